// The keyboard, the theme and the buttons that copy a command.

const focusedItem = () => document.activeElement.closest(".item");

function moveBy(offset) {
  const visible = items.filter((item) => !item.hidden);
  const current = visible.indexOf(focusedItem());
  focusInView(visible[current < 0 ? 0 : current + offset]?.firstElementChild);
}

// What comes back above the focus pushes it down the page.
function clearFilterAndKeepFocus() {
  clearFilter();
  const focused = document.activeElement;
  if (focused.matches(".cell")) goToMatrix(itemAt(focused.hash));
  else if (focused !== document.body) focusInView(focused);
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
  m: () => goToMatrix(focusedItem()),
};

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return clearFilterAndKeepFocus();
  if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key in shortcuts) {
    event.preventDefault();
    shortcuts[event.key]();
  }
});
byId("theme").onclick = switchTheme;
byId("filters").onsubmit = (event) => {
  event.preventDefault();
  goToMatrix();
};
if (navigator.clipboard) {
  for (const command of all(".command")) command.after(copyButton(command));
}
