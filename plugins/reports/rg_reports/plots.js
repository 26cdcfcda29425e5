// Small plots as SVG. A plot is { title, xAxis, yAxis, series }.
//
// An axis is { label, range, log, integer }. On a `log` axis, the range and the series hold log10
// of the values, and the ticks are labelled with the values themselves.
// A series is { x, y, colour, label, style }, in which null leaves a gap. Without a style it is a
// line. The styles are "points", "crosses", "dashes", "dotted" and "area".

const WIDTH = 360;
const HEIGHT = 215;

// The edges of the area within the axes.
const LEFT = 52;
const RIGHT = 348;
const TOP = 22;
const BOTTOM = 180;

const MAX_TICK_GAPS = 5;

// By style. A path of no length, "h0", shows as a dot because its ends are round.
const MARKERS = { points: "h0", crosses: "m-3,-3l6,6m0,-6l-6,6" };
const STROKE_WIDTHS = { points: 3.6, dotted: 0.8 };
const DASHES = { dashes: "5 4", dotted: "1 3" };
const LEGEND_KEYS = { points: "● ", crosses: "✕ ", area: "■ ", dashes: "- - " };

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

// A range for an axis that holds these values, with a margin.
function paddedRange(values) {
  const finite = values.filter(Number.isFinite);
  const low = finite.length ? Math.min(...finite) : 0;
  const high = finite.length ? Math.max(...finite) : 1;
  // One value alone, or 0 alone, needs a margin too.
  const margin = 0.04 * (high - low) || 0.05 * Math.abs(high) || 1;
  return [low - margin, high + margin];
}

// The multiples between low and high of a gap that is 1, 2 or 5 times a power of ten.
function roundNumbers(low, high, leastGap = 0) {
  const span = high - low;
  const unit = 10 ** Math.floor(Math.log10(span / MAX_TICK_GAPS));
  const multiple = [1, 2, 5, 10].find((each) => span / (each * unit) <= MAX_TICK_GAPS);
  const gap = Math.max(leastGap, unit * multiple);

  const first = Math.ceil(low / gap);
  const last = Math.floor(high / gap);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

// Values for the ticks of a logarithmic axis, whose ends are given as log10.
function logTickValues(low, high) {
  const decades = high - low;
  if (decades < 0.8) {
    return roundNumbers(10 ** low, 10 ** high);
  }
  if (decades < 2.2) {
    const multiples = decades < 1.6 ? [1, 2, 5] : [1, 3];
    const powers = [0, 1, 2, 3].map((offset) => 10 ** (Math.floor(low) + offset));
    return powers.flatMap((power) => multiples.map((multiple) => multiple * power));
  }
  return roundNumbers(low, high, 1).map((exponent) => 10 ** exponent);
}

function tickText(value) {
  const rounded = Number(value.toPrecision(9)); // 0.1 + 0.2 is to read 0.3
  const size = Math.abs(value);
  if (value === 0 || (size >= 1e-3 && size < 1e6)) {
    return String(rounded);
  }
  return rounded.toExponential().replace("+", "");
}

// Each tick is { position, text }.
function ticks(axis) {
  const [low, high] = axis.range;
  const leastGap = axis.integer ? 1 : 0;
  const values = axis.log ? logTickValues(low, high) : roundNumbers(low, high, leastGap);
  return values
    .map((value) => ({ position: axis.log ? Math.log10(value) : value, text: tickText(value) }))
    .filter(({ position }) => low <= position && position <= high);
}

// A function from an axis's range to the picture's coordinates.
function scale(axis, start, end) {
  const [low, high] = axis.range;
  return (value) => start + ((value - low) / (high - low)) * (end - start);
}

// The commands of an SVG path through a series, or of a marker at each of its points.
function pathCommands({ x, y, style }, toX, toY) {
  const hasPoint = (index) => Number.isFinite(x[index]) && Number.isFinite(y[index]);
  let commands = "";
  for (let index = 0; index < x.length; index++) {
    if (!hasPoint(index)) {
      continue;
    }
    const point = `${toX(x[index]).toFixed(1)},${toY(y[index]).toFixed(1)}`;
    if (MARKERS[style]) {
      commands += `M${point}${MARKERS[style]}`;
    } else if (hasPoint(index - 1)) {
      commands += `L${point}`;
    } else {
      commands += `M${point}${MARKERS.points}`; // so that a point between two gaps shows
    }
  }
  return commands;
}

function paint({ colour, style }) {
  if (style === "area") {
    return { fill: colour, "fill-opacity": 0.3 };
  }
  return {
    fill: "none",
    stroke: colour,
    "stroke-width": STROKE_WIDTHS[style] ?? 1.5,
    "stroke-linecap": "round",
  };
}

// All the series, in an inner picture that cuts off whatever lies outside the axes.
function drawSeries(series, toX, toY) {
  const paths = series.map((each) =>
    svgElement("path", {
      d: pathCommands(each, toX, toY),
      "stroke-dasharray": DASHES[each.style] ?? "none",
      ...paint(each),
    }),
  );
  const width = RIGHT - LEFT;
  const height = BOTTOM - TOP;
  const viewBox = `${LEFT} ${TOP} ${width} ${height}`;
  return svgElement("svg", { x: LEFT, y: TOP, width, height, viewBox }, ...paths);
}

function drawText(text, x, y, attributes = {}) {
  return svgElement("text", { x, y, "text-anchor": "middle", ...attributes }, text);
}

function drawRule(commands) {
  return svgElement("path", { d: commands, stroke: "#222", "stroke-width": 0.8, fill: "none" });
}

function drawAxes(xAxis, yAxis, toX, toY) {
  const parts = [drawRule(`M${LEFT},${TOP}V${BOTTOM}H${RIGHT}`)];
  for (const { position, text } of ticks(xAxis)) {
    const x = toX(position);
    parts.push(drawRule(`M${x},${BOTTOM}v4`));
    parts.push(drawText(text, x, BOTTOM + 16));
  }
  for (const { position, text } of ticks(yAxis)) {
    const y = toY(position);
    parts.push(drawRule(`M${LEFT},${y}h-4`));
    parts.push(drawText(text, LEFT - 6, y + 4, { "text-anchor": "end" }));
  }
  return parts;
}

function legendEntry({ label, colour, style }) {
  const key = element("b", {}, LEGEND_KEYS[style] ?? "— ");
  key.style.color = colour;
  return element("span", {}, key, label);
}

// A figure element, with the legend as its caption.
function drawPlot({ title, xAxis, yAxis, series }) {
  const toX = scale(xAxis, LEFT, RIGHT);
  const toY = scale(yAxis, BOTTOM, TOP);
  const centre = (LEFT + RIGHT) / 2;
  const picture = svgElement(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    drawSeries(series, toX, toY),
    ...drawAxes(xAxis, yAxis, toX, toY),
    drawText(title, centre, 13, { "font-size": 12.5 }),
    drawText(xAxis.label, centre, HEIGHT - 4),
    drawText(yAxis.label ?? "", -(TOP + BOTTOM) / 2, 10, { transform: "rotate(-90)" }),
  );

  const legend = series.filter((each) => each.label).map(legendEntry);
  return element("figure", {}, picture, element("figcaption", {}, ...legend));
}
