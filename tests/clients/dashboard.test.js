import assert from "node:assert/strict";
import { test } from "node:test";
import { assertDealPage, createDeal, fetchDeals, deleteDeal, updateDeal } from "./dashboard-page.js";
import { getAlert, getButton, buildViewUrl, saveStage, getStageField, getStatus } from "./dashboard-page.js";
import { DASHBOARD, findFreePort, saveScreenshot, startServer, startBrowser } from "./harness.js";

const demo = await startServer("Dashboard: ", ["npm", "run", "demo"], {
  cwd: DASHBOARD,
  env: { API_PORT: await findFreePort() },
});
const openPage = await startBrowser();

const formatDollars = (amount) => `$${Math.round(amount).toLocaleString("en-US")}`;
const getList = (page, name) => page.getByRole("list", { name, exact: true });
const hasFocus = (locator) => locator.evaluate((element) => element === document.activeElement);

/** Creates a deal that is deleted after the test, and opens it in a new page. */
async function openDeal(t, input) {
  const id = await createDeal(demo, { name: "Harbour lighting", ...input });
  t.after(() => deleteDeal(demo, id));
  return { id, ...(await openPage(t, buildViewUrl(demo.link, { deal: id }))) };
}

async function assertInViewport(locator) {
  const { x, y, width, height } = await locator.boundingBox();
  const viewport = locator.page().viewportSize();
  assert.ok(width > 0 && x >= 0 && x + width <= viewport.width, `${locator} is outside the viewport horizontally`);
  assert.ok(y >= 0 && y + height <= viewport.height, `${locator} is outside the viewport vertically`);
}

test("it shows the weighted pipeline against a week ago, my milestones, and a deal's activities and history", async (t) => {
  const { page, errors } = await openPage(t, demo.link);
  const asOf = new Date(Date.now() - 7 * 24 * 3600 * 1000).toISOString();
  const { initiatives, pipeline, viewer } = await demo.executeQuery(`{
    initiatives(filter: { stage: { in: [PROSPECT, QUALIFIED, PROPOSAL] } }) {
      groups { weightedSum { amount } }
    }
    pipeline(asOf: "${asOf}", filter: { stage: { in: [PROSPECT, QUALIFIED, PROPOSAL] } }) {
      weightedSum { amount }
    }
    viewer {
      assignedMilestones(filter: { status: { in: [PLANNED, ACTIVE] } }, orderBy: [DUE_DATE_ASC]) {
        nodes { project { initiative { name activities { nodes { body } } history { totalCount } } } }
      }
    }
  }`);
  const currentAmount = initiatives.groups[0].weightedSum[0].amount;
  const previousAmount = pipeline[0].weightedSum[0].amount;
  await page.locator(".pipeline > strong", { hasText: formatDollars(currentAmount) }).waitFor();
  await page
    .getByText(`Up ${formatDollars(currentAmount - previousAmount)} A week ago: ${formatDollars(previousAmount)}`)
    .waitFor();
  await getStatus(page, "Live").waitFor();
  assert.ok(!page.url().includes(demo.token));

  const assignedInitiatives = viewer.assignedMilestones.nodes.map(({ project }) => project.initiative);
  await getList(page, "My open milestones").getByRole("button").first().click();
  const displayedNames = await getList(page, "My open milestones").locator("p").allInnerTexts();
  assert.deepEqual(
    displayedNames,
    assignedInitiatives.slice(0, 5).map(({ name }) => name),
  );
  const [{ name, activities, history }] = assignedInitiatives;
  await page.getByRole("heading", { name }).waitFor();
  for (const { body } of activities.nodes) await getList(page, "Activities").getByText(body).waitFor();
  assert.equal(await getList(page, "History").getByRole("listitem").count(), history.totalCount);

  await page.setViewportSize({ width: 1280, height: 880 });
  await page.locator("tbody tr", { hasText: "Proposal" }).first().click();
  await getList(page, "History").getByText("Step: New lead → First meeting").waitFor();
  await saveScreenshot(page, "dashboard.png");
  assert.deepEqual(errors, []);
});

test("it paginates and filters, and a reload preserves the filter, the page and the open deal", async (t) => {
  const { page, errors } = await openPage(t, demo.link);
  const allDeals = await fetchDeals(demo);
  await assertDealPage(page, allDeals);
  for (const [name, offset] of [
    ["Next", 8],
    ["Next", 16],
    ["Previous", 8],
    ["Previous", 0],
  ]) {
    await getButton(page, name).click();
    await assertDealPage(page, allDeals, offset);
  }

  await page.locator(".bars .WON").click();
  await page.getByLabel("Name").fill("no such deal");
  await page.getByText("Nothing matches").waitFor();
  await page.getByLabel("Name").fill(" SOLAR ");
  await assertDealPage(page, await fetchDeals(demo, { stage: { eq: "WON" }, name: { contains: "solar" } }));

  await page.getByLabel("Name").fill("r");
  const wonDeals = await fetchDeals(demo, { stage: { eq: "WON" }, name: { contains: "r" } });
  await assertDealPage(page, wonDeals);
  await getButton(page, "Next").click();
  await getButton(page, wonDeals[9].name).click();
  await page.reload();
  await assertDealPage(page, wonDeals, 8);
  await page.getByRole("heading", { name: wonDeals[9].name }).waitFor();
  assert.equal(await page.getByLabel("Name").inputValue(), "r");
  assert.deepEqual(errors, []);
});

test("a URL with an invalid cursor, stage and deal still renders a working page", async (t) => {
  const { page } = await openPage(t, buildViewUrl(demo.link, { after: "x", stage: "x", deal: "x" }));
  await assertDealPage(page, await fetchDeals(demo));
  await getButton(page, "Close").click();
  await page.locator("aside").waitFor({ state: "detached" });
});

test("an edit, a delete and its undo show in a second window", async (t) => {
  const { page, errors } = await openDeal(t, { projects: [{ name: "Survey" }] });
  const popupPromise = page.waitForEvent("popup");
  await getButton(page, "Open a second window").click();
  const secondWindow = await popupPromise;
  await secondWindow.setViewportSize({ width: 1280, height: 800 });
  await secondWindow.locator(".bars .LOST", { hasText: "6 deals" }).waitFor();

  await saveStage(page, "LOST");
  await secondWindow.locator(".bars .LOST", { hasText: "7 deals" }).waitFor();
  await secondWindow.getByText("Stage: Prospect → Lost").waitFor();

  await getButton(page, "Delete").click();
  await secondWindow.getByText("This deal was deleted").waitFor();
  await secondWindow.locator(".bars .LOST", { hasText: "6 deals" }).waitFor();
  await getButton(page, "Undo delete").click();
  await getList(secondWindow, "Projects").getByText("Survey").waitFor();
  await secondWindow.locator(".bars .LOST", { hasText: "7 deals" }).waitFor();
  assert.deepEqual(errors, []);
});

for (const delay of [0, 400]) {
  test(`arrow keys held for ${delay} ms save no intermediate stage`, async (t) => {
    const { page, id } = await openDeal(t, { stage: "QUALIFIED" });
    for (let press = 0; press < 3; press++) await getStageField(page).press("ArrowDown", { delay });
    await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    await page.getByText("Stage: Qualified → Lost").waitFor();
    const { initiative } = await demo.executeQuery(`{ initiative(id: "${id}") { stage version } }`);
    assert.deepEqual(initiative, { stage: "LOST", version: 2 });
    assert.equal(await page.getByRole("alert").count(), 0);
  });
}

test("Save does not overwrite a stage that another user set concurrently", async (t) => {
  const { page, id } = await openDeal(t);
  await getStageField(page).selectOption("LOST");
  await updateDeal(demo, id, { stage: "WON" });
  await getButton(page, "Save").click();
  await getAlert(page, "Not saved. Someone else changed this deal first.").waitFor();
  await page.getByText("Stage: Prospect → Won").waitFor();
  assert.equal(await getStageField(page).inputValue(), "WON");
});

test("unchecking a milestone restores its previous status, even after a reload", async (t) => {
  const statuses = ["Planned", "Active", "Cancelled"];
  const milestones = statuses.map((label, index) => ({ name: `M${index}`, status: label.toUpperCase() }));
  const { page } = await openDeal(t, { projects: [{ name: "Survey", milestones }] });
  for (const expected of [["Done", "Done", "Done"], statuses]) {
    await page.reload();
    await page.locator("summary").click();
    for (const [index, text] of expected.entries()) {
      const row = getList(page, "Milestones").getByRole("listitem").nth(index);
      await row.getByRole("checkbox").click();
      await row.getByText(text).waitFor();
    }
  }
});

test("another currency is appended to a total, and is converted once it has an exchange rate", async (t) => {
  const value = { amount: "1000", currency: "EUR" };
  const { initiatives } = await demo.executeQuery(
    "{ initiatives(filter: { stage: { eq: PROPOSAL } }) { groups { total { amount } } } }",
  );
  const initialTotal = Number(initiatives.groups[0].total.amount);
  const { page } = await openDeal(t, { stage: "PROPOSAL", value });
  await page.getByText(`${formatDollars(initialTotal)} + €1,000`).waitFor();
  await page.locator(".pipeline > strong", { hasText: "+ €500" }).waitFor();
  await page.getByText("no exchange rate").waitFor();

  await demo.executeQuery(
    'mutation { updateOrg(input: { exchangeRates: [{ currency: "EUR", rate: "1.5" }] }) { __typename } }',
  );
  await page.getByText(formatDollars(initialTotal + 1500), { exact: true }).waitFor();
  assert.doesNotMatch(await page.locator(".pipeline").innerText(), /€|exchange rate/);
});

test("a won deal is converted at the rate of its close date", async (t) => {
  const { initiatives } = await demo.executeQuery(
    "{ initiatives(filter: { stage: { eq: WON } }) { groups { total { amount } } } }",
  );
  await demo.executeQuery(`mutation { updateOrg(input: { exchangeRateHistory: [
    { currency: "EUR", rate: "3", validFrom: "2019-01-01" }, { currency: "EUR", rate: "1.5", validFrom: "2021-01-01" }
  ] }) { __typename } }`);
  const value = { amount: "1000", currency: "EUR" };
  const { page } = await openDeal(t, { stage: "WON", closeDate: "2020-01-01", value });
  const expectedTotal = Number(initiatives.groups[0].total.amount) + 3000;
  await page.getByText(formatDollars(expectedTotal), { exact: true }).waitFor();
});

test("pagination stays correct under concurrent deletes", async (t) => {
  for (let index = 0; index < 11; index++) await createDeal(demo, { name: `Quay ${index}` });
  const fetchQuayDeals = () => fetchDeals(demo, { name: { contains: "Quay" } });
  const allDeals = await fetchQuayDeals();
  const { page } = await openPage(t, buildViewUrl(demo.link, { name: "Quay" }));
  await getButton(page, "Next").click();
  await assertDealPage(page, allDeals, 8);

  await deleteDeal(demo, allDeals[0].id);
  await assertDealPage(page, await fetchQuayDeals(), 7);
  for (const { id } of allDeals.slice(8)) await deleteDeal(demo, id);
  await assertDealPage(page, allDeals.slice(1, 8));
  for (const { id } of allDeals.slice(1, 8)) await deleteDeal(demo, id);
  await page.getByText("Nothing matches").waitFor();
});

test("a project shows all its record types, and indicates a truncated list", async (t) => {
  const project = {
    name: "Survey",
    milestones: Array.from({ length: 1001 }, (_, index) => ({ name: `M${index}` })),
    deliverables: [{ name: "Work plan" }],
    resources: [{ name: "Lift", kind: "EQUIPMENT", quantity: 2 }],
    teams: [{ name: "Crew", members: [{ name: "Ana" }] }],
  };
  const { page } = await openDeal(t, { projects: [project] });
  await page.locator("summary").click();
  for (const text of ["first 1000 of 1001", "M999", "Work plan", "2 × Lift", "Ana"]) {
    await page.locator("details").getByText(text, { exact: true }).waitFor();
  }
});

for (const width of [390, 1280]) {
  test(`at ${width} px, bars, stages, values and an opened deal are in the viewport`, async (t) => {
    const name = "Longname".repeat(20);
    const { page } = await openDeal(t, { name, value: { amount: "12345678.90" } });
    await page.setViewportSize({ width, height: 800 });
    await getButton(page, "Close").click();
    await assertInViewport(page.locator(".LOST .bar"));

    const row = page.locator("tbody tr").first();
    await row.getByRole("button", { name }).click();
    await getStageField(page).waitFor();
    await assertInViewport(page.getByRole("heading", { name }));
    await assertInViewport(getStageField(page));
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);

    await getButton(page, "Close").click();
    assert.ok(await hasFocus(row.getByRole("button")));
    await assertInViewport(row.getByText("Prospect"));
    await assertInViewport(row.getByText("$12,345,678.90"));
  });
}

test("Next and Previous keep the focus, to the end of the list", async (t) => {
  const { page } = await openPage(t, buildViewUrl(demo.link, { stage: "WON" }));
  const wonDeals = await fetchDeals(demo, { stage: { eq: "WON" } });
  for (const [name, offset] of [
    ["Next", 8],
    ["Previous", 0],
  ]) {
    await getButton(page, name).press("Enter");
    await assertDealPage(page, wonDeals, offset);
    assert.ok(await getButton(page, name).isDisabled());
    assert.ok(await hasFocus(getButton(page, name)));
  }
});

test("without a token it shows which link to open, and that link signs in", async (t) => {
  const { page } = await openPage(t, new URL(demo.link).origin);
  await getAlert(page, "make dashboard").waitFor();
  await page.goto(demo.link);
  await page.getByRole("heading", { name: "Larkspur Power Systems" }).waitFor();
});

test("a read-only token's edit is not saved, and a revoked token's page is cleared", async (t) => {
  const { createToken } = await demo.executeQuery(
    'mutation { createToken(repId: "rep:1", name: "Wall", readOnly: true) { tokenId token } }',
  );
  const link = buildViewUrl(demo.link.replace(demo.token, createToken.token), { deal: "initiative:1" });
  const { page } = await openPage(t, link);
  await getButton(page, "Delete").click();
  await getAlert(page, "Not saved.").waitFor();
  await demo.executeQuery(`mutation { revokeToken(tokenId: "${createToken.tokenId}") }`);
  await getAlert(page, "not signed in").waitFor();
  assert.equal(await page.locator("main").count(), 0);
});
