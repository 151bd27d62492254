// Apollo Client setup for salesgraph. Copy this file into your application.
import { ApolloClient, ApolloLink, HttpLink, InMemoryCache, makeVar } from "@apollo/client";
import { CombinedGraphQLErrors } from "@apollo/client/errors";
import { GraphQLWsLink } from "@apollo/client/link/subscriptions";
import { createClient } from "graphql-ws";
import { retry, tap, timer } from "rxjs";

const HEALTH_CHECK_INTERVAL_MS = 3000;
const TIMEOUT_MS = 6000;
const MAX_RETRY_DELAY_MS = 2000;

export const connection = makeVar<"Connecting" | "Live" | "Offline" | "Signed out">("Connecting");

export function connect(url: string, token: string) {
  const headers = { Authorization: `Bearer ${token}` };
  const httpLink = new HttpLink({
    uri: url,
    headers,
    fetch: (uri, options) => fetch(uri, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }),
  });
  const link = ApolloLink.split(
    ({ operationType }) => operationType === "subscription",
    resubscribeLink.concat(new GraphQLWsLink(createSocket(url, headers))),
    httpLink,
  );
  // A live query that was deduplicated with an identical one would miss its initial result.
  return { client: new ApolloClient({ link, cache: createCache(), queryDeduplication: false }) };
}

export function getErrorCode(error: unknown) {
  if (CombinedGraphQLErrors.is(error)) return error.errors[0].extensions?.code;
}

/** Exponential backoff in milliseconds, with jitter so that clients do not all reconnect at once. */
export function getRetryDelay(retryCount: number) {
  return Math.min(250 * 2 ** retryCount, MAX_RETRY_DELAY_MS) * (1 - Math.random() / 2);
}

/** Creates a socket that reconnects indefinitely. graphql-ws then resends each live query. */
function createSocket(url: string, headers: Record<string, string>) {
  let timeoutId: ReturnType<typeof setTimeout>;
  function resetTimer(callback: () => void, delayMs: number) {
    clearTimeout(timeoutId);
    timeoutId = setTimeout(callback, delayMs);
  }
  // A hung server does not close the socket, and one with a hung database still responds to
  // pings, so the health check is a real query.
  function checkHealth() {
    resetTimer(socket.terminate, TIMEOUT_MS);
    socket.subscribe(
      { query: "{ viewer { id } }" },
      {
        next: ({ data }) => data && resetTimer(checkHealth, HEALTH_CHECK_INTERVAL_MS),
        error() {},
        complete() {},
      },
    );
  }
  const socket = createClient({
    url: url.replace(/^http/, "ws"),
    connectionParams: headers,
    retryAttempts: Infinity,
    retryWait: (retryCount) =>
      new Promise((resolve) => setTimeout(resolve, getRetryDelay(retryCount))),
    shouldRetry: () => connection() !== "Signed out",
    on: {
      connecting: () => resetTimer(socket.terminate, TIMEOUT_MS),
      connected: checkHealth,
      closed: (event) => {
        clearTimeout(timeoutId);
        const { code } = event as CloseEvent;
        if (code === 4403) connection("Signed out");
        else if (code !== 1000) connection("Offline");
      },
    },
  });
  return socket;
}

/** A server that loses its database connection ends each live query but keeps the socket open. */
const resubscribeLink = new ApolloLink((operation, forward) =>
  forward(operation).pipe(
    tap((result) => {
      if (!result.data) throw new CombinedGraphQLErrors(result);
      connection("Live");
    }),
    retry({
      resetOnSuccess: true,
      delay: (error, retryCount) => {
        const code = getErrorCode(error);
        if (code === "UNAUTHENTICATED") connection("Signed out");
        if (code !== "UNAVAILABLE" && code !== "RATE_LIMITED") throw error;
        connection("Offline");
        return timer(getRetryDelay(retryCount));
      },
    }),
  ),
);

/** Live queries need no cache. These settings are for any regular queries that you add. */
function createCache() {
  const recordTypes = `Org Rep Customer Contact PipelineStep Initiative Activity
    Project Team Member Milestone Deliverable Resource SalesQuota FieldDefinition`.split(/\s+/);
  // These types have no ID. Without `merge`, a query for some fields would evict the others.
  const connectionTypes = [...recordTypes, "Event"].map((type) => `${type}Connection`);
  const mergedTypes = ["Money", "Address", "Geo", "PageInfo", ...connectionTypes];
  return new InMemoryCache({
    possibleTypes: { Node: recordTypes },
    // An ID such as "project:42" includes its type, so it is already a unique cache key.
    dataIdFromObject: ({ id }) => id as string | undefined,
    typePolicies: Object.fromEntries(mergedTypes.map((type) => [type, { merge: true }])),
  });
}
