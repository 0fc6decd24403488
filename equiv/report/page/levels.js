// Reads what payload.py packs. Numbers arrive as levels on a logarithmic scale, and null where they are not known.

const LEVELS_PER_DECADE = 24;
const ZERO = -9999;
const INFINITE = 9999;
const KINDS = { w: "within", o: "over", m: "mixed", u: "unknown" };

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// The stretches of course.py. `to` is the step after a stretch's last.
function stretchesOf({ course }) {
  let to = 0;
  return course.lengths.map((length, i) => {
    to += length;
    const kind = KINDS[course.kinds[i]];
    return { from: to - length, to, kind, used: course.used[i], error: course.errors[i], limit: course.limits[i] };
  });
}

const fails = ({ kind }) => kind === "over" || kind === "mixed";
const isPlottable = (level) => level > ZERO + 1 && level < INFINITE;

function spell(level) {
  if (!isPlottable(level)) return level < 0 ? "0" : "not finite";
  const value = 10 ** (level / LEVELS_PER_DECADE);
  return value >= 0.01 && value < 1e4 ? String(Number(value.toPrecision(2))) : value.toExponential(1);
}

function usedText(level) {
  if (isPlottable(level)) return `about ${spell(level)}× the limit`;
  return level > 0 ? "over the limit" : "no error";
}

function stretchText({ from, to, kind, used }) {
  const isSingle = to - from === 1;
  const steps = isSingle ? `step ${from}` : `steps ${from} to ${to - 1}`;
  const verdicts = {
    within: isSingle ? "passes" : "all pass",
    over: isSingle ? "fails" : "all fail",
    mixed: "at least one fails",
    unknown: "no verdict is recorded",
  };
  const amount = used === null ? "" : `, ${isSingle ? "" : "at worst "}${usedText(used)}`;
  return `${steps}: ${verdicts[kind]}${amount}`;
}
