import { useReactiveVar } from "@apollo/client/react";
import { useEffect, useState } from "react";
import { formatDealCount, formatLabel, formatMoney, STAGES, sumAmounts } from "./format";
import {
  ClosedTotalsDocument,
  PastPipelineDocument,
  PipelineDocument,
  type RatesFragment,
} from "./generated/graphql";
import { useLive } from "./hooks";
import { ErrorAlert } from "./components";
import { FIRST_PAGE, updateView, view } from "./view";

const HOUR_MS = 3600 * 1000;
const getWeekAgoTimestamp = () => new Date(Date.now() - 7 * 24 * HOUR_MS).toISOString();

export function Pipeline({ rates }: { rates: RatesFragment }) {
  const { result, error } = useLive(PipelineDocument, {});
  const closed = useLive(ClosedTotalsDocument, {});
  const selectedStage = useReactiveVar(view).stage;
  if (!result) return <ErrorAlert error={error} />;

  // The server omits empty groups.
  const weighted = sumAmounts(result.open.groups[0]?.weightedSum ?? [], rates);
  const bars = STAGES.map((stage) => {
    const group = result.initiatives.groups.find(({ key }) => key[0] === stage);
    const total = closed.result?.initiatives.groups.find(({ key }) => key[0] === stage)?.total;
    const amounts = total && !closed.error ? [total] : (group?.sum ?? []);
    return { stage, count: group?.count ?? 0, ...sumAmounts(amounts, rates) };
  });
  const maxSum = Math.max(1, ...bars.map(({ sum }) => sum));
  return (
    <section className="pipeline">
      <h2>Weighted pipeline</h2>
      <ErrorAlert error={error} />
      <strong>{weighted.text}</strong>
      <Trend current={weighted} rates={rates} />
      <div className="bars">
        <h3>Full value by stage</h3>
        {bars.map(({ stage, count, sum, text }) => (
          <button
            key={stage}
            className={stage}
            aria-pressed={stage === selectedStage}
            onClick={() =>
              updateView({ stage: stage === selectedStage ? "" : stage, ...FIRST_PAGE })
            }
          >
            <span>
              {formatLabel(stage)} <small>{formatDealCount(count)}</small>
            </span>
            <b>{text}</b>
            <span className="bar" style={{ width: `${(100 * Math.max(0, sum)) / maxSum}%` }} />
          </button>
        ))}
      </div>
      {bars.some(({ isFullyConverted }) => !isFullyConverted) && (
        <small>Amounts after a + have no exchange rate, and are not in the bars.</small>
      )}
    </section>
  );
}

function Trend({
  current,
  rates,
}: {
  current: ReturnType<typeof sumAmounts>;
  rates: RatesFragment;
}) {
  // A page can stay open for days.
  const [asOf, setAsOf] = useState(getWeekAgoTimestamp);
  useEffect(() => {
    const timer = setInterval(() => setAsOf(getWeekAgoTimestamp()), HOUR_MS);
    return () => clearInterval(timer);
  }, []);
  const { result, error } = useLive(PastPipelineDocument, { asOf });
  if (error) return <p className="trend">No figure for a week ago</p>;
  if (!result) return <p className="trend">…</p>;
  const previous = sumAmounts(result.pipeline[0]?.weightedSum ?? [], rates);
  const change = current.sum - previous.sum;
  const formattedChange = formatMoney({ amount: `${Math.abs(change)}`, currency: rates.currency });
  const canCompare = current.isFullyConverted && previous.isFullyConverted;
  return (
    <p className="trend">
      {canCompare && change > 0 && <span className="badge WON">Up {formattedChange}</span>}
      {canCompare && change < 0 && <span className="badge late">Down {formattedChange}</span>} A
      week ago: {previous.text}
    </p>
  );
}
