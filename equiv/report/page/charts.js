// Draws SVG. Values arrive as levels on a logarithmic scale: see payload.py.

const LEVELS_PER_DECADE = 24;
const ZERO = -9999;
const INFINITE = 9999;
const SHADES = 4;

// Text only ever enters the page through `append` and `setAttribute`, so none of it is read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child !== null));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const isPlottable = (level) => level > ZERO + 1 && level < INFINITE;

function spell(level) {
  if (!isPlottable(level)) return level < 0 ? "0" : "not finite";
  const value = 10 ** (level / LEVELS_PER_DECADE);
  return value >= 0.01 && value < 1e4 ? String(Number(value.toPrecision(2))) : value.toExponential(1);
}

function ratioLevel(error, limit) {
  if (error === ZERO) return ZERO;
  return error >= INFINITE || limit === ZERO ? INFINITE : error - limit;
}

// One shade a decade: from -SHADES up to -1 within the limit, from 1 up to SHADES over it.
function shade(ratio) {
  const decade = Math.ceil(ratio / LEVELS_PER_DECADE);
  return ratio > 0 ? Math.min(decade, SHADES) : Math.max(decade - 1, -SHADES);
}

function points({ stride, errors, limits }, steps) {
  return errors.map((error, i) => ({
    from: i * stride,
    to: Math.max(Math.min((i + 1) * stride, steps), i * stride + 1),
    error,
    limit: limits[i],
    ratio: ratioLevel(error, limits[i]),
  }));
}

const stepsText = ({ from, to }) => (to - from > 1 ? `steps ${from} to ${to - 1}` : `step ${from}`);
const ratioText = (ratio) => (isPlottable(ratio) ? `about ${spell(ratio)}× the limit` : ratio > 0 ? "over" : "equal");

// What is over its limit is hatched, so that it stands out without colour.
function swatch(box, grade, title) {
  const area = svg("rect", { ...box, class: `shade${grade}` }, svg("title", {}, title));
  return grade > 0 ? [area, svg("rect", { ...box, class: "hatch" })] : [area];
}

function legend() {
  const grades = [-4, -3, -2, -1, 1, 2, 3, 4];
  const bounds = ["0.001", "0.01", "0.1", "1×", "10", "100", "1000"];
  return svg(
    "svg",
    { class: "legend", width: 272, height: 26, role: "img", "aria-label": "Hatched cells are over their limit" },
    grades.map((grade, i) => swatch({ x: i * 34, y: 0, width: 33, height: 10 }, grade, "error over limit")),
    bounds.map((text, i) => svg("text", { x: (i + 1) * 34, y: 23, "text-anchor": "middle" }, text)),
  );
}

// A tensor's row in the map of tensors by steps.
function strip(tensor, steps) {
  const box = ({ from, to }) => ({
    x: `${(100 * from) / steps}%`,
    width: `${(100 * (to - from)) / steps}%`,
    height: "100%",
  });
  const cells = (tensor.series ? points(tensor.series, steps) : []).map((point) =>
    swatch(box(point), shade(point.ratio), `${stepsText(point)}: ${ratioText(point.ratio)}`),
  );
  if (!tensor.series && tensor.firstBad !== null) {
    cells.push(swatch(box({ from: tensor.firstBad, to: tensor.firstBad + 1 }), SHADES, tensor.problem));
  }
  return svg("svg", { class: "strip", "aria-hidden": "true" }, cells);
}

function stepTicks(steps, most) {
  const rough = Math.max(1, steps / most);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.ceil(steps / gap) }, (_, i) => i * gap);
}

// Zero and infinity have no place on a logarithmic axis, so each gets a lane of its own beyond its ends.
function levelAxis(levels, top, bottom) {
  const decades = levels.filter(isPlottable).map((level) => level / LEVELS_PER_DECADE);
  const high = Math.ceil(Math.max(...(decades.length ? decades : [0])) + 0.05);
  const low = Math.floor(Math.min(high - 1, ...decades));
  const lanes = [ZERO, INFINITE].filter((end) => levels.some((level) => !isPlottable(level) && level * end > 0));
  const [from, to] = [bottom - (lanes.includes(ZERO) ? 22 : 0), top + (lanes.includes(INFINITE) ? 22 : 0)];
  const y = (level) => {
    if (!isPlottable(level)) return level < 0 ? bottom : top;
    return from + ((to - from) * (level / LEVELS_PER_DECADE - low)) / (high - low);
  };
  const ticks = lanes.map((level) => [level, level < 0 ? "0" : "inf"]);
  for (let decade = high; decades.length && decade >= low; decade -= Math.ceil((high - low) / 6)) {
    ticks.push([decade * LEVELS_PER_DECADE, decade ? `1e${decade}` : "1"]);
  }
  return { y, ticks };
}

function plot(tensor, steps, width) {
  const [left, right, top, bottom] = [52, width - 8, 20, 196];
  const course = points(tensor.series, steps);
  const x = (step) => left + ((right - left) * step) / steps;
  const middle = ({ from, to }) => x((from + to) / 2);
  const { y, ticks } = levelAxis([...tensor.series.errors, ...tensor.series.limits], top, bottom);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const limitPath = course.map((point) => `${x(point.from)},${y(point.limit)} ${x(point.to)},${y(point.limit)}`);
  const errorPath = course.map((point) => `${middle(point)},${y(point.error)}`);
  const size = course.length > 40 ? 2 : 3.5;
  const mark = (point) =>
    point.ratio > 0
      ? svg("path", { class: "over", d: diamond(middle(point), y(point.error), size + 1.5) })
      : svg("circle", { class: "within", cx: middle(point), cy: y(point.error), r: size - 0.5 });
  const reading = (point) =>
    svg(
      "rect",
      { class: "reading", x: x(point.from), width: x(point.to) - x(point.from), y: top, height: bottom - top },
      svg("title", {}, `${stepsText(point)}: error about ${spell(point.error)}, limit about ${spell(point.limit)}`),
    );
  const firstBad = (step, at = x(step + 0.5)) => [
    svg("line", { class: "first-bad", x1: at, x2: at, y1: top - 4, y2: bottom }),
    label(`first bad step: ${step}`, at, 11, at > width / 2 ? "end" : "start"),
  ];
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} 216`, role: "img", "aria-label": `Error of ${tensor.name} against step` },
    ticks.map(([level, text]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
      label(text, left - 6, y(level) + 4, "end"),
    ]),
    label("step", left - 14, 213, "end"),
    stepTicks(steps, width / 70).map((step) => label(step, x(step + 0.5), 213, "middle")),
    tensor.firstBad === null ? null : firstBad(tensor.firstBad),
    svg("polyline", { class: "limit", points: limitPath.join(" ") }),
    svg("polyline", { class: "course", points: errorPath.join(" ") }),
    course.map(mark),
    course.map(reading),
  );
}

const diamond = (x, y, r) => `M${x},${y - r}l${r},${r}l${-r},${r}l${-r},${-r}z`;

function heatMap({ cells }, width) {
  const columns = Math.max(1, ...cells.map((row) => row.length));
  const across = Math.min(width / columns, 48);
  const down = Math.max(Math.min(180 / cells.length, 28), 2);
  const gap = Math.min(across, down) > 7 ? 1 : 0;
  const box = (x, y) => ({ x: x * across, y: y * down, width: across - gap, height: down - gap });
  return svg(
    "svg",
    { class: "heat", viewBox: `0 0 ${width} ${down * cells.length}`, role: "img", "aria-label": "Error over limit" },
    cells.map((row, y) => row.flatMap((ratio, x) => swatch(box(x, y), shade(ratio), ratioText(ratio)))),
  );
}
