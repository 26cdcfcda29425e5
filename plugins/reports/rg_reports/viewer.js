// The spectra of the row that is chosen in the table above. viewer.py describes the data.

const MAX_LINEAR_ALPHA = 12; // past it the axis is logarithmic, so that 2 and 3 stay apart
const MAX_SHARE_IN_VIEW = 0.85; // the smallest values would leave the tail a sliver of the axis

// The outline of a curve's histogram, in which all of its values would have an area of 1.
function histogramOutline(curve, [low, high]) {
  const [count, bins] = curve;
  const width = (high - low) / bins.length;
  const x = [low];
  const y = [0];
  bins.forEach((inBin, bin) => {
    const height = inBin / count / width;
    x.push(low + bin * width, low + (bin + 1) * width);
    y.push(height, height);
  });
  x.push(x.at(-1));
  y.push(0);
  return { x, y };
}

function densityPlot(snapshot, nullName) {
  const outline = (curve) => histogramOutline(curve, snapshot.range);
  const series = [];
  if (snapshot.null) {
    const label = `${nullName} null`;
    series.push({ ...outline(snapshot.null), label, colour: GREY, style: "area" });
  }
  series.push({ ...outline(snapshot.values), label: "measured", colour: BLUE });
  for (const [theory, curve] of snapshot.theories ?? []) {
    series.push({ ...outline(curve), label: theory, colour: BLACK });
  }

  const highest = Math.max(...series.flatMap((each) => each.y));
  return {
    title: `density, step ${snapshot.step}`,
    xAxis: { label: "value", range: paddedRange(snapshot.range), log: true },
    yAxis: { label: "density of log10", range: [0, 1.05 * highest] },
    series,
  };
}

// Each tail of a curve as { x, y }: log10 of the values, and of the share at least as large.
function decodeTails(curve, [low, high], data) {
  const tails = curve.slice(2);
  return tails.map(([count, topLevel, ...drops]) => {
    const levels = [topLevel];
    for (const drop of drops) {
      levels.push(levels.at(-1) - drop);
    }
    return {
      x: levels.map((level) => low + (level / data.levels) * (high - low)),
      y: data.ranks[count].map((rank) => Math.log10(rank / count)),
    };
  });
}

// The x of the points that a tail's axis must hold. A series always has its largest value in view.
function valuesInView({ x, y, style }) {
  const isFittedLine = style === "dashes";
  if (isFittedLine) {
    return x;
  }
  return x.filter((_, index) => index === 0 || y[index] < Math.log10(MAX_SHARE_IN_VIEW));
}

function tailPlot(snapshot, nullName, data) {
  const tails = (curve) => decodeTails(curve, snapshot.range, data);
  const series = [];
  if (snapshot.null) {
    tails(snapshot.null).forEach((draw, index) => {
      const label = index === 0 ? `${nullName} null` : "";
      series.push({ ...draw, label, colour: LIGHT_GREY });
    });
  }

  const [measured] = tails(snapshot.values);
  const measuredLabel = snapshot.fit ? "measured" : `measured (${snapshot.status})`;
  series.push({ ...measured, label: measuredLabel, colour: BLUE, style: "points" });
  if (snapshot.fit) {
    const [label, colour, x, shares] = snapshot.fit;
    series.push({ x, y: shares.map(Math.log10), label, colour, style: "dashes" });
  }

  // A theory may reach far beyond the data, so it is added once the axes are settled.
  const xRange = paddedRange(series.flatMap(valuesInView));
  const yRange = paddedRange(series.flatMap((each) => each.y));
  for (const [theory, curve] of snapshot.theories ?? []) {
    const [predicted] = tails(curve);
    series.push({ ...predicted, label: theory, colour: BLACK });
  }

  return {
    title: `tail, step ${snapshot.step}`,
    xAxis: { label: "value", range: xRange, log: true },
    yAxis: { label: "share at least as large", range: yRange, log: true },
    series,
  };
}

// Gives these axes one range, unless that would leave one of them under a fifth of it.
function shareRange(axes) {
  const low = Math.min(...axes.map((axis) => axis.range[0]));
  const high = Math.max(...axes.map((axis) => axis.range[1]));
  const staysVisible = (axis) => 5 * (axis.range[1] - axis.range[0]) > high - low;
  if (axes.every(staysVisible)) {
    for (const axis of axes) {
      axis.range = [low, high];
    }
  }
}

// A column for each snapshot, with its density over its tail. One snapshot has them side by side.
function drawSnapshots(entry, data, subject) {
  const draw = (plot) => drawPlot({ ...plot, subject });
  const densities = entry.snapshots.map((snapshot) => densityPlot(snapshot, entry.null));
  const tails = entry.snapshots.map((snapshot) => tailPlot(snapshot, entry.null, data));
  for (const plots of [densities, tails]) {
    shareRange(plots.map((plot) => plot.xAxis));
    shareRange(plots.map((plot) => plot.yAxis));
  }

  let columns;
  if (entry.snapshots.length > 1) {
    columns = densities.map((density, index) =>
      element("div", {}, draw(density), draw(tails[index])),
    );
  } else {
    columns = [...densities, ...tails].map(draw);
  }
  const grid = element("div", { className: "panels steps" }, ...columns);
  grid.style.setProperty("--across", columns.length);
  return grid;
}

// The range of the null's alpha, as a rectangle over each window of more than one step.
function nullBands(windows, toAxis) {
  const wide = windows.filter(([firstStep, lastStep]) => lastStep > firstStep);
  return wide.map(([firstStep, lastStep, low, high], index) => ({
    x: [firstStep, lastStep, lastStep, firstStep],
    y: [low, low, high, high].map(toAxis),
    label: index === 0 ? "its 99% range" : "",
    colour: LIGHT_GREY,
    style: "area",
  }));
}

// One column of the fits against the step. Alpha is set beside its null's.
function trendPlot(entry, [name, title, level], steps) {
  const trends = entry.trends;
  const isAlpha = name === "alpha";
  const log = isAlpha && Math.max(...trends.alpha, ...(trends.null_alpha ?? [])) > MAX_LINEAR_ALPHA;
  const toAxis = (value) => (log && value !== null ? Math.log10(value) : value);
  const xAxis = { label: "step", range: paddedRange(steps), integer: true };
  const y = trends[name].map(toAxis);

  const series = [];
  if (isAlpha && trends.null_alpha) {
    const nulls = trends.null_alpha.map(toAxis);
    series.push({ x: steps, y: nulls, label: `${entry.null} null`, colour: GREY, style: "dashes" });
  }
  series.push({ x: steps, y, colour: BLUE });
  series.push({ x: steps, y, colour: BLUE, style: "points" });
  if (isAlpha && trends.at_bound) {
    const atBound = y.map((value, index) => (trends.at_bound[index] ? value : null));
    series.push({ x: steps, y: atBound, label: "at-bound", colour: RED, style: "crosses" });
  }
  if (level !== null) {
    series.push({ x: xAxis.range, y: [level, level].map(toAxis), colour: BLACK, style: "dotted" });
  }

  // The null's range can be vast, so it is added once the axis is settled.
  const yAxis = { range: paddedRange(series.flatMap((each) => each.y)), log };
  if (isAlpha) {
    series.unshift(...nullBands(entry.band, toAxis));
  }
  return { title, xAxis, yAxis, series };
}

// A plot for each column that the entry has. A run of one step has none.
function drawTrends(entry, data, subject) {
  const columns = data.columns.filter(([name]) => Object.hasOwn(entry.trends ?? {}, name));
  const plots = columns.map((column) => trendPlot(entry, column, data.steps[entry.steps]));
  const figures = plots.map((plot) => drawPlot({ ...plot, subject }));
  return element("div", { className: "panels" }, ...figures);
}

// Fills `root` with the spectra of whichever row of the table is chosen.
function startViewer(root, table) {
  const data = dataOf(root);
  const show = (index) => {
    const entry = data.entries[index];
    const [matrix, spectrum] = table.rows[index];
    const subject = `${matrix} · ${spectrum}`;
    const text = element("p", { className: "quiet" }, entry.text);
    explainParagraph(text);
    root.replaceChildren(
      element("h3", {}, subject),
      text,
      drawSnapshots(entry, data, subject),
      drawTrends(entry, data, subject),
    );
  };
  const firstWithValues = data.entries.findIndex((entry) => entry.snapshots.length > 0);
  table.offerChoice(show, firstWithValues);
}

// Fills `root` with the health of whichever matrix is chosen. health.py describes the data.
function startHealthViewer(root, table) {
  const { steps, figures, layers } = dataOf(root);
  const show = (index) => {
    const [subject] = table.rows[index];
    const { lines, alerts } = layers[index];
    const plots = [];
    figures.forEach((figure, place) => {
      const series = [{ x: steps, y: lines[place], colour: BLUE }];
      if (lines[place].some(Number.isFinite)) {
        plots.push(drawPanel({ ...figure, subject, xLabel: "step", alerts, series }));
      }
    });
    const grid = element("div", { className: "panels" }, ...plots);
    root.replaceChildren(element("h3", {}, subject), grid);
  };
  const firstWithAlerts = layers.findIndex((layer) => layer.alerts.length > 0);
  table.offerChoice(show, firstWithAlerts);
}

for (const root of document.querySelectorAll(".viewer")) {
  startViewer(root, tables.get(root.closest("section")));
}
for (const root of document.querySelectorAll(".health-viewer")) {
  startHealthViewer(root, tables.get(root.closest("section")));
}
