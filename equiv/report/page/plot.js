// A tensor's error and its limit against the step.

const PLOT = { left: 52, top: 20, bottom: 196, height: 216, lane: 22 };

const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
const diamond = (x, y, r) => `M${x},${y - r}l${r},${r}l${-r},${r}l${-r},${-r}z`;

function stepTicks(steps, most) {
  const rough = Math.max(1, steps / most);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.ceil(steps / gap) }, (_, i) => i * gap);
}

// Zero and infinity have no place on a logarithmic axis, so each gets a lane of its own beyond its ends.
function levelAxis(levels) {
  const decades = levels.filter(isPlottable).map((level) => level / LEVELS_PER_DECADE);
  const high = Math.ceil(Math.max(...(decades.length ? decades : [0])) + 0.05);
  const low = Math.floor(Math.min(high - 1, ...decades));
  const lanes = [ZERO, INFINITE].filter((end) => levels.some((level) => !isPlottable(level) && level * end > 0));
  const from = PLOT.bottom - (lanes.includes(ZERO) ? PLOT.lane : 0);
  const to = PLOT.top + (lanes.includes(INFINITE) ? PLOT.lane : 0);
  const y = (level) => {
    if (!isPlottable(level)) return level < 0 ? PLOT.bottom : PLOT.top;
    return from + ((to - from) * (level / LEVELS_PER_DECADE - low)) / (high - low);
  };
  const ticks = lanes.map((level) => [level, level < 0 ? "0" : "inf"]);
  for (let decade = high; decades.length && decade >= low; decade -= Math.ceil((high - low) / 6)) {
    ticks.push([decade * LEVELS_PER_DECADE, decade ? `1e${decade}` : "1"]);
  }
  return { y, ticks };
}

function pointMark(point, x, y, size) {
  if (fails(point)) return svg("path", { class: "over", d: diamond(x, y, size + 1.5) });
  return svg("circle", { class: point.kind, cx: x, cy: y, r: size - 0.5 });
}

function firstBadMark(step, x, width) {
  return [
    svg("line", { class: "first-bad", x1: x, x2: x, y1: PLOT.top - 4, y2: PLOT.bottom }),
    label(`first bad step: ${step}`, x, 11, x > width / 2 ? "end" : "start"),
  ];
}

// An invisible band that gives a point's numbers to the pointer.
function reading(point, left, right) {
  const limit = point.limit === null ? "" : `, limit about ${spell(point.limit)}`;
  const title = svg("title", {}, `${stretchText(point)}\nplotted: about ${spell(point.error)}${limit}`);
  const box = { x: left, width: right - left, y: PLOT.top, height: PLOT.bottom - PLOT.top };
  return svg("rect", { class: "reading", ...box }, title);
}

// `points` are the stretches that have an error.
function plot(tensor, points, steps, width) {
  const right = width - 8;
  const x = (step) => PLOT.left + ((right - PLOT.left) * step) / steps;
  const middle = ({ from, to }) => x((from + to) / 2);
  const limited = points.filter((point) => point.limit !== null);
  const { y, ticks } = levelAxis([...points.map((point) => point.error), ...limited.map((point) => point.limit)]);

  const limitPath = limited.map(({ from, to, limit }) => `${x(from)},${y(limit)} ${x(to)},${y(limit)}`);
  const errorPath = points.map((point) => `${middle(point)},${y(point.error)}`);
  const size = points.length > 40 ? 2 : 3.5;
  const hasBadStep = tensor.firstBad !== null && points.some(fails);
  const baseline = PLOT.height - 3;
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${PLOT.height}`, role: "img", "aria-label": `${tensor.name} against step` },
    ticks.map(([level, text]) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: right, y1: y(level), y2: y(level) }),
      label(text, PLOT.left - 6, y(level) + 4, "end"),
    ]),
    label("step", PLOT.left - 14, baseline, "end"),
    stepTicks(steps, width / 70).map((step) => label(step, x(step + 0.5), baseline, "middle")),
    hasBadStep ? firstBadMark(tensor.firstBad, x(tensor.firstBad + 0.5), width) : null,
    svg("polyline", { class: "limit", points: limitPath.join(" ") }),
    svg("polyline", { class: "course", points: errorPath.join(" ") }),
    points.map((point) => pointMark(point, middle(point), y(point.error), size)),
    points.map((point) => reading(point, x(point.from), x(point.to))),
  );
}

function plotKey(tensor, points) {
  const key = (kind, text) => html("span", { class: `key ${kind}` }, text);
  const longest = Math.max(...points.map(({ from, to }) => to - from));
  const what = tensor.isBudget ? "the most-used budget" : "the worst element";
  const isUnderLine = (point) => fails(point) && point.limit !== null && point.error <= point.limit;
  return hint(
    key("within", "passes"),
    key("over", "fails"),
    points.some((point) => point.limit !== null) ? key("limit", "limit") : null,
    ` A point is ${what} of ${longest > 1 ? `${longest} steps` : "a step"}.`,
    points.some(isUnderLine) ? " One that fails under the line does so by its typical (median) error." : null,
  );
}
