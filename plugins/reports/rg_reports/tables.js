// Tables that sort and filter. Only the rows scrolled to so far are in the document.
// Every text goes in as a text node, never as markup.

const ROWS_AT_ONCE = 100;
const MIN_ROWS_TO_FILTER = 8;
const byName = new Intl.Collator("en", { numeric: true }).compare; // layer 2 before layer 10

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// "1,200", "-0.3 [-0.5, -0.1]" and "inf" all start with a number; NaN if the text does not.
function leadingNumber(text) {
  return parseFloat(text.replace(/,(?=\d{3})/g, "").replace("−", "-").replace(/^(-?)inf$/, "$1Infinity"));
}

class Table {
  constructor(root) {
    Object.assign(this, JSON.parse(root.querySelector("script").textContent));
    this.body = root.querySelector("tbody");
    this.scroller = root.querySelector(".scroll");
    this.headers = [...root.querySelectorAll("th")];
    this.order = this.rows.map((_, index) => index);
    this.filter = element("input", { type: "search", ariaLabel: "Filter the rows", oninput: () => this.refresh() });
    this.count = element("span", { className: "quiet count", role: "status" });
    const example = this.headings.findLast((heading, column) => this.numeric[column] && /^\w+$/.test(heading));
    this.filter.placeholder = example ? `Filter: words, or ${this.headings.includes("alpha") ? "alpha" : example}<3` : "Filter";
    if (this.rows.length >= MIN_ROWS_TO_FILTER) {
      root.prepend(element("div", { className: "tools" }, this.filter, this.count));
    }
    this.headers.forEach((header, column) => {
      header.replaceChildren(element("button", { title: "Sort" }, header.textContent));
      header.onclick = () => this.sort(column);
    });
    this.scroller.onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.scroller;
      if (scrollTop + 2 * clientHeight > scrollHeight) this.extend();
    };
    this.refresh();
  }

  // Numbers come before other texts, and blanks last, in either direction.
  sort(column) {
    const sign = this.headers[column].ariaSort === "ascending" ? -1 : 1;
    for (const header of this.headers) header.ariaSort = null;
    this.headers[column].ariaSort = sign > 0 ? "ascending" : "descending";
    const texts = this.rows.map((row) => row[column]);
    const numbers = texts.map(leadingNumber);
    const kinds = texts.map((text, index) => (text === "" ? 2 : Number.isNaN(numbers[index]) ? 1 : 0));
    this.order.sort((a, b) => kinds[a] - kinds[b] || sign * (numbers[a] - numbers[b] || byName(texts[a], texts[b])));
    this.refresh();
  }

  // A row must hold every word, and meet every comparison such as "alpha<3" or "block=7".
  tests() {
    const keys = this.headings.map((heading) => heading.toLowerCase().replaceAll(" ", "_"));
    const words = this.filter.value.toLowerCase().replace(/\s*([<>]=?|=)\s*/g, "$1").split(/\s+/);
    return words.filter(Boolean).map((word) => {
      const [, key, relation, bound] = word.match(/^(.+?)([<>]=?|=)(.+)$/) ?? [];
      const column = keys.indexOf(key);
      if (column < 0) return (row) => row.some((text) => text.toLowerCase().includes(word));
      return (row) => {
        const sign = Math.sign(leadingNumber(row[column]) - Number(bound));
        if (Number.isNaN(sign)) return relation === "=" && row[column].toLowerCase() === bound;
        return relation.includes("<=>"[sign + 1]);
      };
    });
  }

  refresh() {
    const tests = this.tests();
    this.kept = this.order.filter((index) => tests.every((test) => test(this.rows[index])));
    const [kept, all] = [this.kept.length, this.rows.length].map((count) => count.toLocaleString("en"));
    this.count.textContent = tests.length ? `${kept} of ${all} rows` : `${all} rows`;
    this.body.replaceChildren();
    this.scroller.scrollTop = 0;
    this.extend();
    if (this.onchoose && this.kept.length && !this.kept.includes(this.chosen)) this.choose(this.kept[0]);
  }

  extend() {
    const shown = this.body.rows.length;
    this.body.append(...this.kept.slice(shown, shown + ROWS_AT_ONCE).map((index) => this.line(index)));
  }

  line(index) {
    const cells = this.rows[index].map((text, column) => {
      const className = this.numeric[column] ? "number" : text === "differs-from-null" ? "marked" : "";
      return element("td", { className }, text);
    });
    const line = element("tr", { ariaCurrent: index === this.chosen }, ...cells);
    line.onclick = () => this.onchoose && this.choose(index);
    return line;
  }

  // Calls `onchoose(index)` for the row that is clicked, or reached with the arrow keys.
  offerChoice(onchoose) {
    this.onchoose = onchoose;
    this.scroller.classList.add("choice");
    this.scroller.tabIndex = 0;
    this.scroller.onkeydown = (event) => {
      const place = this.kept.indexOf(this.chosen) + { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!(place in this.kept)) return;
      event.preventDefault();
      while (place >= this.body.rows.length) this.extend();
      this.choose(this.kept[place]);
      this.body.rows[place].scrollIntoView({ block: "nearest" });
    };
  }

  choose(index) {
    this.chosen = index;
    [...this.body.rows].forEach((line, place) => (line.ariaCurrent = this.kept[place] === index));
    this.onchoose(index);
  }
}

const tables = new Map([...document.querySelectorAll(".table")].map((root) => [root, new Table(root)]));
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = () => document.querySelector(`${link.hash} > details`)?.setAttribute("open", "");
}
