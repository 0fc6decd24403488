// Opening items, and keeping the address and the browser's history in step with that.

const tensorsOfItems = unpack(byId("tensors").textContent);
const links = all("a[href^='#']");

const itemAt = (hash) => items.find(({ id }) => `#${id}` === hash);

async function draw(item) {
  const tensors = (await tensorsOfItems)[items.indexOf(item)];
  const place = item.querySelector(".tensors");
  if (item.open && place?.childElementCount === 0) showTensors(place, tensors, Number(item.dataset.steps));
}

async function reveal(item) {
  if (item.hidden) clearFilter();
  item.open = true;
  await draw(item);
  item.firstElementChild.focus({ preventScroll: true });
  item.scrollIntoView();
}

function focusInView(element) {
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// The cell that stands for the item, which may be that of another platform; or else the first.
function goToMatrix(item) {
  const own = item && all("#matrix .cell").find((cell) => cell.hash === `#${item.id}`);
  const shown = ".cell:not([hidden])";
  focusInView(own?.parentElement.querySelector(shown) ?? byId("matrix").querySelector(shown));
}

// The entry that is left remembers its link, so that Back can return to it.
function follow(link, item) {
  history.replaceState({ link: links.indexOf(link) }, "");
  history.pushState(null, "", link.hash);
  reveal(item);
}

function arrive() {
  const link = links[history.state?.link];
  const item = itemAt(location.hash);
  if (link?.checkVisibility()) focusInView(link);
  else if (item) reveal(item);
}

// Opening and closing add no entry, or Back would have to go through all of them.
function nameInAddress(item) {
  if (item.open === (location.hash === `#${item.id}`)) return;
  if (item.open) history.replaceState(null, "", `#${item.id}`);
  else history.replaceState(null, "", location.href.split("#")[0]);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const item = itemAt(link.hash);
  if (item || link.matches(".back")) event.preventDefault();
  if (item) follow(link, item);
  else if (link.matches(".back")) goToMatrix(link.closest(".item"));
  else if (byId(link.hash.slice(1))?.hidden) clearFilter();
});
for (const item of items) {
  item.ontoggle = () => {
    nameInAddress(item);
    draw(item);
  };
}
addEventListener("popstate", arrive);
if (itemAt(location.hash)) reveal(itemAt(location.hash));
