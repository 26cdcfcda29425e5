// Small plots as SVG. A logarithmic axis takes log10 of its values, and labels the values.

const WIDTH = 360, HEIGHT = 215, LEFT = 52, RIGHT = 348, TOP = 22, BOTTOM = 180;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function extent(values) {
  const present = values.filter(Number.isFinite);
  const [low, high] = present.length ? [Math.min(...present), Math.max(...present)] : [0, 1];
  const margin = 0.04 * (high - low) || 0.05 * Math.abs(high) || 1;
  return [low - margin, high + margin];
}

function roundNumbers(low, high, least = 0) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = Math.max(least, unit * [1, 2, 5, 10].find((size) => (high - low) / (size * unit) <= 5));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

// Each is [its place, its text].
function ticks({ range: [low, high], log, whole }) {
  let values = roundNumbers(low, high, whole || log ? 1 : 0).map((place) => (log ? 10 ** place : place));
  if (log && high - low < 0.8) {
    values = roundNumbers(10 ** low, 10 ** high);
  } else if (log && high - low < 2.2) {
    const decades = [0, 1, 2, 3].map((offset) => 10 ** (Math.floor(low) + offset));
    values = decades.flatMap((decade) => (high - low < 1.6 ? [1, 2, 5] : [1, 3]).map((size) => size * decade));
  }
  const text = (value) => {
    const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
    return plain ? String(+value.toPrecision(9)) : (+value.toPrecision(9)).toExponential().replace("+", "");
  };
  const marks = values.map((value) => [log ? Math.log10(value) : value, text(value)]);
  return marks.filter(([place]) => low <= place && place <= high);
}

// A series has x, y and a colour, and may have a label and a style:
// "points", "crosses", "dashes", "dotted" or "area". Without one it is a line. null leaves a gap.
function marks({ x, y, colour, style }, toX, toY) {
  const drawn = { points: "h0", crosses: "m-3,-3l6,6m0,-6l-6,6" }[style];
  const has = (index) => Number.isFinite(x[index]) && Number.isFinite(y[index]);
  const d = x.map((_, index) => {
    if (!has(index)) return "";
    const place = `${toX(x[index]).toFixed(1)},${toY(y[index]).toFixed(1)}`;
    return drawn || !has(index - 1) ? `M${place}${drawn ?? "h0"}` : `L${place}`;
  });
  const paint = style === "area"
    ? { fill: colour, "fill-opacity": 0.3 }
    : { fill: "none", stroke: colour, "stroke-width": { points: 3.6, dotted: 0.8 }[style] ?? 1.5, "stroke-linecap": "round" };
  return shape("path", { d: d.join(""), "stroke-dasharray": { dashes: "5 4", dotted: "1 3" }[style] ?? "none", ...paint });
}

// An axis has a label and a range, and may be `log` or `whole`.
function plot(title, xAxis, yAxis, series) {
  const scale = ({ range: [low, high] }, from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);
  const [toX, toY] = [scale(xAxis, LEFT, RIGHT), scale(yAxis, BOTTOM, TOP)];
  const text = (words, x, y, more) => shape("text", { x, y, "text-anchor": "middle", ...more }, words);
  const rule = (d) => shape("path", { d, stroke: "#222", "stroke-width": 0.8, fill: "none" });
  const area = { x: LEFT, y: TOP, width: RIGHT - LEFT, height: BOTTOM - TOP };
  const picture = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    // The inner picture cuts off whatever lies outside the axes.
    shape("svg", { ...area, viewBox: Object.values(area).join(" ") }, ...series.map((each) => marks(each, toX, toY))),
    rule(`M${LEFT},${TOP}V${BOTTOM}H${RIGHT}`),
    ...ticks(xAxis).flatMap(([at, words]) => [rule(`M${toX(at)},${BOTTOM}v4`), text(words, toX(at), BOTTOM + 16)]),
    ...ticks(yAxis).flatMap(([at, words]) => [
      rule(`M${LEFT},${toY(at)}h-4`),
      text(words, LEFT - 6, toY(at) + 4, { "text-anchor": "end" }),
    ]),
    text(title, (LEFT + RIGHT) / 2, 13, { "font-size": 12.5 }),
    text(xAxis.label, (LEFT + RIGHT) / 2, HEIGHT - 4),
    text(yAxis.label ?? "", -(TOP + BOTTOM) / 2, 10, { transform: "rotate(-90)" }),
  );
  const legend = series.filter(({ label }) => label).map(({ label, colour, style }) => {
    const key = element("b", {}, { points: "● ", crosses: "✕ ", area: "■ ", dashes: "- - " }[style] ?? "— ");
    key.style.color = colour;
    return element("span", {}, key, label);
  });
  return element("figure", {}, picture, element("figcaption", {}, ...legend));
}
