// Filtering, links, the theme and the keyboard.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

const items = all(".item");
const verdictButtons = all("#filters button");
const tensorsOfItems = unpack(byId("tensors").textContent);

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const verdicts = verdictButtons.filter((button) => button.getAttribute("aria-pressed") === "true");
  for (const item of items) {
    const { verdict, words: text } = item.dataset;
    const wanted = !verdicts.length || verdicts.some((button) => button.value === verdict);
    item.hidden = !wanted || !words.every((word) => `${text} ${verdict}`.toLowerCase().includes(word));
  }
  for (const cell of all("#matrix .cell")) cell.hidden = byId(cell.hash.slice(1)).hidden;
  hideEmptyRowsAndColumns();
  const shown = items.filter((item) => !item.hidden).length;
  byId("shown").value = shown < items.length ? `${shown} of ${items.length} shown` : "";
  byId("nothing").hidden = shown > 0;
}

function hideEmptyRowsAndColumns() {
  const isEmpty = (node) => !node.querySelector(".cell:not([hidden])");
  const rows = all("#matrix tbody tr");
  for (const part of [...rows, ...byId("matrix").tBodies]) part.hidden = isEmpty(part);
  for (const header of all("#matrix th.backend")) {
    const cells = rows.map((row) => row.cells[header.cellIndex]);
    header.hidden = cells.every(isEmpty);
    for (const cell of cells) cell.hidden = header.hidden;
  }
}

function clearFilter() {
  byId("search").value = "";
  for (const button of verdictButtons) button.setAttribute("aria-pressed", false);
  filter();
}

async function draw(item) {
  const tensors = (await tensorsOfItems)[items.indexOf(item)];
  const place = item.querySelector(".tensors");
  if (item.open && place?.childElementCount === 0) showTensors(place, tensors, Number(item.dataset.steps));
}

async function reveal(hash) {
  const item = items.find(({ id }) => `#${id}` === hash);
  if (!item) return;
  if (item.hidden) clearFilter();
  item.open = true;
  await draw(item);
  item.firstElementChild.focus({ preventScroll: true });
  item.scrollIntoView();
}

function moveBy(offset) {
  const visible = items.filter((item) => !item.hidden);
  const current = visible.indexOf(document.activeElement.closest(".item"));
  visible[current < 0 ? 0 : current + offset]?.firstElementChild.focus();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

function copyButton(command) {
  const button = html("button", { type: "button", class: "copy" }, "Copy");
  button.onclick = () =>
    navigator.clipboard.writeText(command.textContent).then(
      () => (button.textContent = "Copied"),
      () => getSelection().selectAllChildren(command),
    );
  return button;
}

const shortcuts = {
  "/": () => byId("search").focus(),
  j: () => moveBy(1),
  k: () => moveBy(-1),
  m: () => document.querySelector("#matrix .cell:not([hidden])")?.focus(),
};

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return clearFilter();
  if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key in shortcuts) {
    event.preventDefault();
    shortcuts[event.key]();
  }
});
// A click on the link that is already in the address bar changes no hash, but should open its item again.
document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash));
addEventListener("hashchange", () => reveal(location.hash));
byId("theme").onclick = switchTheme;
byId("search").oninput = filter;
byId("filters").onsubmit = (event) => {
  event.preventDefault();
  shortcuts.m();
};
for (const button of verdictButtons) {
  button.onclick = () => {
    button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
    filter();
  };
}
for (const item of items) item.ontoggle = () => draw(item);
if (navigator.clipboard) for (const command of all(".command")) command.after(copyButton(command));
reveal(location.hash);
