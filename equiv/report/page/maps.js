// Shaded areas: a tensor's strip of steps, the heat map of its elements, and their legend.

const SHADES = 4;

// One shade a decade: from -SHADES up to -1 within the limit, from 1 up to SHADES over it.
function shade(used) {
  const decade = Math.ceil(used / LEVELS_PER_DECADE);
  return used > 0 ? Math.min(decade, SHADES) : Math.max(decade - 1, -SHADES);
}

// What fails has a pattern, so that it stands out without colour.
function swatch(box, kind, grade, title) {
  const colour = grade === null ? `plain-${kind}` : `shade${grade}`;
  const area = svg("rect", { ...box, class: colour }, svg("title", {}, title));
  const pattern = { over: "hatch", mixed: "dots" }[kind];
  return pattern ? [area, svg("rect", { ...box, class: pattern })] : [area];
}

function legend(stretches, steps) {
  const grades = [-4, -3, -2, -1, 1, 2, 3, 4];
  const bounds = ["0.001", "0.01", "0.1", "1×", "10", "100", "1000"];
  const box = (i) => ({ x: i * 34, y: 0, width: 33, height: 10 });
  const scale = svg(
    "svg",
    { class: "legend", width: 272, height: 26, role: "img", "aria-label": "Hatched steps are over their limit" },
    grades.map((grade, i) => swatch(box(i), grade > 0 ? "over" : "within", grade, "error over limit")),
    bounds.map((text, i) => svg("text", { x: (i + 1) * 34, y: 23, "text-anchor": "middle" }, text)),
  );
  const has = (test) => stretches.some(test);
  const words = hint(
    "Error as a multiple of its limit. Hatched steps fail.",
    has(({ kind }) => kind === "mixed") ? " Of dotted steps, at least one fails." : null,
    has(({ kind, used }) => kind === "within" && used === null) ? " Green steps pass by an unrecorded margin." : null,
    has(({ kind }) => kind === "unknown") ? " Grey steps have no recorded verdict." : null,
    has(({ to }) => to === steps) ? null : " Blank steps were not run.",
  );
  return [scale, words];
}

// A tensor's row in the map of tensors by steps.
function strip(stretches, steps) {
  const percent = (step) => `${(100 * step) / steps}%`;
  const cells = stretches.map((stretch) => {
    const box = { x: percent(stretch.from), width: percent(stretch.to - stretch.from), height: "100%" };
    return swatch(box, stretch.kind, stretch.used === null ? null : shade(stretch.used), stretchText(stretch));
  });
  // In a long stream the first failure can be narrower than a pixel.
  const first = stretches.find(fails);
  const mark = first ? svg("rect", { class: "first-bad", x: percent(first.from), width: 1, height: "100%" }) : null;
  return svg("svg", { class: "strip", "aria-hidden": "true" }, cells, mark);
}

function heatMap({ cells }, width) {
  const columns = Math.max(1, ...cells.map((row) => row.length));
  const across = Math.min(width / columns, 48);
  const down = Math.max(Math.min(180 / cells.length, 28), 2);
  const gap = Math.min(across, down) > 7 ? 1 : 0;
  const cell = (used, x, y) => {
    const box = { x: x * across, y: y * down, width: across - gap, height: down - gap };
    return swatch(box, used > 0 ? "over" : "within", shade(used), usedText(used));
  };
  return svg(
    "svg",
    { class: "heat", viewBox: `0 0 ${width} ${down * cells.length}`, role: "img", "aria-label": "Error over limit" },
    cells.map((row, y) => row.flatMap((used, x) => cell(used, x, y))),
  );
}
