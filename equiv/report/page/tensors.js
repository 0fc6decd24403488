// The tensors of one item: the map, the chosen tensor's panel and the table.

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const verdictOf = (tensor) => (tensor.passed ? "pass" : "mismatch");
const icon = (verdict) => svg("svg", { class: "icon", "aria-hidden": "true" }, svg("use", { href: `#${verdict}` }));
const hint = (...content) => html("p", { class: "hint" }, content);

function table(kind, headers, rows) {
  const head = html("tr", {}, headers.map((text) => html("th", { scope: "col" }, text)));
  const body = rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell))));
  const whole = html("table", { class: `figures ${kind}` }, html("thead", {}, head), html("tbody", {}, body));
  return html("div", { class: "scroll", tabindex: 0 }, whole);
}

function tensorTable(tensors, choose) {
  const row = (tensor) => {
    const name = html("button", { type: "button", class: verdictOf(tensor) }, icon(verdictOf(tensor)), tensor.name);
    name.onclick = () => choose(tensor).scrollIntoView({ block: "nearest" });
    const { role, rule, firstBad, maxError, used, over, snr, resolution, problem, budgets, passed } = tensor;
    const result = [problem || (passed ? "passes" : "fails"), budgets].filter(Boolean).join(": ");
    return [name, role, rule, firstBad ?? "", maxError, used, over, snr, resolution, result];
  };
  const figures = ["First bad step", "Largest error", "Of limit", "Over", "SNR", "Resolution"];
  const headers = ["Tensor", "Role", "Held to", ...figures, "Result"];
  return table("all", headers, [...tensors].sort((a, b) => a.rank - b.rank).map(row));
}

function panel(tensor, steps, width) {
  const plotted = tensor.series?.isBudget ? "Share of the budget used by " : "Error of ";
  const parts = [html("h4", {}, plotted, html("code", {}, tensor.name), " against step")];
  if (tensor.problem) parts.push(html("p", { class: "problem" }, tensor.problem));
  if (tensor.budgets) parts.push(html("p", {}, tensor.budgets));
  if (tensor.series) {
    const span = tensor.series.stride > 1 ? `${tensor.series.stride} steps` : "a step";
    const key = (kind, text) => html("span", { class: `key ${kind}` }, text);
    parts.push(
      plot(tensor, steps, width),
      hint(key("within", "within"), key("over", "over"), key("limit", "limit"), `A point is the worst of ${span}.`),
    );
  } else parts.push(hint("There are no values to plot."));
  if (tensor.heat) {
    parts.push(
      html("h4", {}, `Where it is off at step ${tensor.heat.step}`),
      heatMap(tensor.heat, width),
      hint(`Shape [${tensor.heat.shape.join(", ")}]: the last axis across, the others down. A cell shows its maximum.`),
    );
  }
  if (tensor.worst.length) {
    const headers = ["Index", "Expected", "Actual", "Error", "Limit"];
    const title = tensor.over ? `Worst elements (${tensor.over} are over)` : "Largest errors";
    parts.push(html("h4", {}, title), table("worst", headers, tensor.worst));
  }
  return parts;
}

function showTensors(place, tensors, statedSteps) {
  const reach = ({ series, firstBad }) => Math.max(series ? (series.errors.length - 1) * series.stride : 0, firstBad);
  const steps = Math.max(statedSteps, ...tensors.map((tensor) => reach(tensor) + 1));
  const chosen = html("div", { class: "chosen" });
  const rows = tensors.map((tensor) =>
    html(
      "button",
      { type: "button", class: verdictOf(tensor), title: tensor.name, "aria-label": `${tensor.name}, ${tensor.used}` },
      icon(verdictOf(tensor)),
      html("span", { class: "label" }, html("bdi", {}, tensor.name)),
      strip(tensor, steps),
      html("span", { class: "used" }, tensor.used),
    ),
  );

  function choose(tensor) {
    rows.forEach((row, i) => {
      row.setAttribute("aria-pressed", tensors[i] === tensor);
      row.tabIndex = tensors[i] === tensor ? 0 : -1;
    });
    chosen.replaceChildren(...panel(tensor, steps, Math.max(chosen.clientWidth, 280)));
    return chosen;
  }

  rows.forEach((row, i) => {
    row.onclick = () => choose(tensors[i]);
    row.onkeydown = (event) => {
      const next = rows[i + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
      if (!next) return;
      event.preventDefault();
      next.focus();
      next.click();
    };
  });

  const axis = html("div", { class: "axis" }, html("span", {}, "step 0"), html("span", {}, steps - 1));
  const map = html("div", { class: "map", role: "group", "aria-label": "Tensors by steps" }, rows, axis);
  const key = [legend(), hint("Error as a multiple of its limit. What is hatched is over it.")];
  place.append(
    html("div", { class: "panes" }, html("div", {}, html("h4", {}, "Tensors by steps"), map, key), chosen),
    html("h4", {}, `Tensors (${tensors.length})`),
    tensorTable(tensors, choose),
  );
  choose(tensors.find((tensor) => tensor.rank === 0));
}
