// The spectra of the row that is chosen in the table above. viewer.py describes the data.

const BLUE = "#1f77b4", GREY = "#8c8c8c", RED = "#c1272d", BLACK = "#111";
const MAX_LINEAR_ALPHA = 12;

class Viewer {
  constructor(root, table) {
    Object.assign(this, JSON.parse(root.firstElementChild.textContent), { root, table });
    table.offerChoice((index) => this.show(index));
    table.choose(Math.max(0, this.entries.findIndex((entry) => entry.snapshots.length)));
  }

  show(index) {
    const entry = this.entries[index];
    const [matrix, spectrum] = this.table.rows[index];
    const densities = this.shared(entry.snapshots.map((each) => this.density(each, entry.null)));
    const tails = this.shared(entry.snapshots.map((each) => this.tail(each, entry.null)));
    const figures = densities.length > 1
      ? densities.map((density, at) => element("div", {}, plot(...density), plot(...tails[at])))
      : [...densities, ...tails].map((each) => plot(...each));
    const steps = element("div", { className: "panels steps" }, ...figures);
    steps.style.setProperty("--across", figures.length);
    this.root.replaceChildren(
      element("h3", {}, `${matrix} · ${spectrum}`),
      element("p", { className: "quiet" }, entry.text),
      steps,
      element("div", { className: "panels" }, ...this.trends(entry)),
    );
  }

  // The steps share their axes, unless that would leave one of them a sliver.
  shared(plots) {
    for (const axes of [1, 2].map((which) => plots.map((each) => each[which]))) {
      const ends = axes.flatMap(({ range }) => range);
      const [low, high] = [Math.min(...ends), Math.max(...ends)];
      if (axes.every(({ range }) => 5 * (range[1] - range[0]) > high - low)) {
        for (const axis of axes) axis.range = [low, high];
      }
    }
    return plots;
  }

  density({ step, range: [low, high], values, null: drawn, theories = [] }, nullName) {
    const stairs = ([count, bins]) => {
      const width = (high - low) / bins.length;
      const x = [...bins, 0].flatMap((_, bin) => [low + bin * width, low + bin * width]);
      return { x, y: [0, ...bins.flatMap((inside) => Array(2).fill(inside / count / width)), 0] };
    };
    const series = [
      ...(drawn ? [{ ...stairs(drawn), label: `${nullName} null`, colour: GREY, style: "area" }] : []),
      { ...stairs(values), label: "measured", colour: BLUE },
      ...theories.map(([label, curve]) => ({ ...stairs(curve), label, colour: BLACK })),
    ];
    const top = 1.05 * Math.max(...series.flatMap(({ y }) => y));
    const x = { label: "value", range: extent([low, high]), log: true };
    return [`density, step ${step}`, x, { label: "density of log10", range: [0, top] }, series];
  }

  tail({ step, range: [low, high], values, null: drawn, theories = [], fit, status }, nullName) {
    const tails = ([, , ...parts]) => parts.map(([count, top, ...drops]) => {
      let place = top;
      const x = [0, ...drops].map((drop) => low + ((place -= drop) / this.levels) * (high - low));
      return { x, y: this.ranks[count].map((rank) => Math.log10(rank / count)) };
    });
    const series = [
      ...(drawn ? tails(drawn) : []).map((draw, at) => ({ ...draw, label: at ? "" : `${nullName} null`, colour: "#b5b5b5" })),
      { ...tails(values)[0], label: fit ? "measured" : `measured (${status})`, colour: BLUE, style: "points" },
    ];
    if (fit) series.push({ label: fit[0], colour: fit[1], x: fit[2], y: fit[3].map(Math.log10), style: "dashes" });
    // The bulk's smallest values would leave the tail a sliver of the axis.
    const inView = series.flatMap(({ x, y, style }) => x.filter((_, at) => !at || style === "dashes" || y[at] < Math.log10(0.85)));
    const x = { label: "value", range: extent(inView), log: true };
    const y = { label: "share at least as large", range: extent(series.flatMap((each) => each.y)), log: true };
    series.push(...theories.map(([label, curve]) => ({ ...tails(curve)[0], label, colour: BLACK })));
    return [`tail, step ${step}`, x, y, series];
  }

  trends({ trends = {}, steps, band, null: nullName }) {
    const x = this.steps[steps];
    return this.columns.filter(([name]) => Object.hasOwn(trends, name)).map(([name, title, level]) => {
      const nulls = name === "alpha" ? trends.null_alpha : undefined;
      const log = name === "alpha" && Math.max(...trends.alpha, ...(nulls ?? [])) > MAX_LINEAR_ALPHA;
      const place = (value) => (log && value !== null ? Math.log10(value) : value);
      const y = trends[name].map(place);
      const series = [{ x, y, colour: BLUE }, { x, y, colour: BLUE, style: "points" }];
      if (nulls) series.unshift({ x, y: nulls.map(place), label: `${nullName} null`, colour: GREY, style: "dashes" });
      if (name === "alpha" && trends.at_bound) {
        series.push({ x, y: y.map((value, at) => (trends.at_bound[at] ? value : null)), label: "at-bound", colour: RED, style: "crosses" });
      }
      const across = { label: "step", range: extent(x), whole: true };
      if (level !== null) series.push({ x: across.range, y: [level, level].map(place), colour: BLACK, style: "dotted" });
      const range = extent(series.flatMap((each) => each.y));
      // The null's range can be vast, so it is added once the axis is settled.
      const windows = name === "alpha" ? band.filter(([first, last]) => last > first) : [];
      series.unshift(...windows.map(([first, last, low, high], at) => ({
        x: [first, last, last, first], y: [low, low, high, high].map(place),
        label: at ? "" : "its 99% range", colour: "#b5b5b5", style: "area",
      })));
      return plot(title, across, { range, log }, series);
    });
  }
}

for (const root of document.querySelectorAll(".viewer")) new Viewer(root, tables.get(root.previousElementSibling));
