// Small plots as SVG. A plot is { title, subject, xAxis, yAxis, series }. Its subject, if it has
// one, stands above the title.
//
// An axis is { label, range, log, integer }. On a `log` axis, the range and the series hold log10
// of the values, and the ticks are labelled with the values themselves.
// A series is { x, y, colour, label, style }, in which null leaves a gap. Without a style it is a
// line. The styles are "points", "faint", "crosses", "dashes", "dotted", "area" and "band".

const BLUE = "#1f77b4";
const GREY = "#8c8c8c";
const LIGHT_GREY = "#b5b5b5";
const RED = "#c1272d";
const BLACK = "#111";

const WIDTH = 360;
const HEIGHT = 215; // without the subject and the legend
const LINE_HEIGHT = 14;
const LETTER_WIDTH = 5.9; // on average; measuring would need the picture to be on the page

// The edges of the area within the axes.
const LEFT = 52;
const RIGHT = 348;
const TOP = 22;
const BOTTOM = 180;

const MAX_TICK_GAPS = 5;

// By style. A path of no length, "h0", shows as a dot because its ends are round.
const MARKERS = { points: "h0", faint: "h0", crosses: "m-3,-3l6,6m0,-6l-6,6" };
const STROKE_WIDTHS = { points: 3.6, faint: 3.6, dotted: 0.8 };
const DASHES = { dashes: "5 4", dotted: "1 3" };
const AREA_OPACITIES = { area: 0.3, band: 0.13 };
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
  if (AREA_OPACITIES[style]) {
    return { fill: colour, "fill-opacity": AREA_OPACITIES[style] };
  }
  return {
    fill: "none",
    stroke: colour,
    "stroke-width": STROKE_WIDTHS[style] ?? 1.5,
    "stroke-opacity": style === "faint" ? 0.35 : 1,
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

// A centred line, which is squeezed if it would not fit the picture.
function drawHeading(text, y, size) {
  const attributes = { "font-size": size };
  if (text.length * LETTER_WIDTH * (size / 11) > WIDTH) {
    Object.assign(attributes, { textLength: WIDTH - 4, lengthAdjust: "spacingAndGlyphs" });
  }
  return drawText(text, WIDTH / 2, y, attributes);
}

// The labelled series, in as many centred lines as they need.
function drawLegend(series) {
  const lines = [];
  let room = 0;
  for (const { label, colour, style } of series.filter((each) => each.label)) {
    const width = (label.length + 4) * LETTER_WIDTH;
    if (width > room) {
      lines.push(drawText("", WIDTH / 2, HEIGHT + LINE_HEIGHT * lines.length + 10));
      room = WIDTH;
    }
    const keyAttributes = { fill: colour, "font-weight": "bold", dx: room < WIDTH ? 9 : 0 };
    lines.at(-1).append(svgElement("tspan", keyAttributes, LEGEND_KEYS[style] ?? "— "), label);
    room -= width;
  }
  return lines;
}

// A figure element. Its picture holds all its texts and styles, so it can be saved as it is.
function drawPlot({ title, subject, xAxis, yAxis, series }) {
  const toX = scale(xAxis, LEFT, RIGHT);
  const toY = scale(yAxis, BOTTOM, TOP);
  const legend = drawLegend(series);
  const top = subject ? -LINE_HEIGHT : 0;
  const height = HEIGHT + LINE_HEIGHT * legend.length + 2 - top;

  const picture = svgElement(
    "svg",
    {
      viewBox: `0 ${top} ${WIDTH} ${height}`,
      width: WIDTH,
      height,
      "font-family": "system-ui, sans-serif",
      "font-size": 11,
      role: "img",
      "aria-label": subject ? `${subject}: ${title}` : title,
    },
    svgElement("rect", { y: top, width: WIDTH, height, fill: "white" }),
    drawSeries(series, toX, toY),
    ...drawAxes(xAxis, yAxis, toX, toY),
    drawHeading(subject ?? "", -2, 10),
    drawHeading(title, 13, 12.5),
    drawText(xAxis.label, (LEFT + RIGHT) / 2, HEIGHT - 4),
    drawText(yAxis.label ?? "", -(TOP + BOTTOM) / 2, 10, { transform: "rotate(-90)" }),
    ...legend,
  );
  return element("figure", {}, picture, saveButtons(picture));
}

// The outline of the area between a series' `low` and `high`.
function bandOutline({ x, low, high, colour }) {
  const indices = [...x.keys()].filter((index) => Number.isFinite(low[index] + high[index]));
  const back = [...indices].reverse();
  return {
    x: [...indices, ...back].map((index) => x[index]),
    y: [...indices.map((index) => low[index]), ...back.map((index) => high[index])],
    colour,
    style: "band",
  };
}

// Where values lie along an axis. NaN leaves a gap.
function positions(values, log) {
  return values?.map((value) => (log ? Math.log10(value ?? NaN) : (value ?? NaN)));
}

// Draws a panel that browser_plots.py has encoded.
function drawPanel({ title, subject, xLabel, yLabel, logX, logY, level, alerts, series }) {
  const lines = series.map((each) => ({
    ...each,
    x: positions(each.x, logX),
    y: positions(each.y, logY),
    low: positions(each.low, logY),
    high: positions(each.high, logY),
  }));
  const drawn = [...lines.filter((line) => line.low).map(bandOutline), ...lines];

  const xRange = paddedRange([...drawn.flatMap((each) => each.x), ...alerts]);
  if (Number.isFinite(level)) {
    drawn.push({ x: xRange, y: positions([level, level], logY), colour: BLACK, style: "dotted" });
  }
  const yRange = paddedRange(drawn.flatMap((each) => each.y));
  alerts.forEach((step, index) => {
    const label = index === 0 ? "alert" : "";
    drawn.push({ x: [step, step], y: yRange, label, colour: RED, style: "dashes" });
  });

  const integer = /^(step|block)/.test(xLabel);
  return drawPlot({
    title,
    subject,
    xAxis: { label: xLabel, range: xRange, log: logX, integer },
    yAxis: { label: yLabel, range: yRange, log: logY },
    series: drawn,
  });
}

for (const root of document.querySelectorAll(".browser-panels")) {
  root.replaceWith(...dataOf(root).map(drawPanel));
}
