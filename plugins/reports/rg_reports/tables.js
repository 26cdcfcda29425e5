// Tables that sort and filter. Only the rows scrolled to so far are in the document.

const ROWS_AT_ONCE = 100;
const MIN_ROWS_TO_FILTER = 8;
const IS_PHONE = matchMedia("(max-width: 40rem)").matches; // as in page.css

// Red is kept for these cells, which show that something went wrong.
const FAULTS = new Set(["non-finite", "error", "damaged", "diverged", "failed", "nan"]);
// The columns that say which row is chosen, of those that a table has.
const CHOICE_HEADINGS = ["matrix", "spectrum"];
// The column that stays in view while the others scroll is the first of these, or else the first.
const NAME_HEADINGS = ["matrix", "type"];

// Puts layer 2 before layer 10.
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

// On a phone a long name wraps, and these marks let it do so between its parts.
function breakableAtDots(text) {
  return text.split(/(?<=\.)(?=\D)/).flatMap((part) => [part, element("wbr")]);
}

// What a cell sorts by. In either direction numbers come first, then other texts, then blanks.
function sortKey(text) {
  const number = leadingNumber(text);
  let group = 0;
  if (text === "") {
    group = 2;
  } else if (Number.isNaN(number)) {
    group = 1;
  }
  return { group, number, text };
}

// `direction` is 1 for ascending, and -1 for descending.
function compareKeys(one, other, direction) {
  if (one.group !== other.group) {
    return one.group - other.group;
  }
  // The difference is NaN for texts and 0 for equal numbers. Either way the names decide.
  const difference = one.number - other.number || compareNames(one.text, other.text);
  return direction * difference;
}

// A row is always known by its index in `rows`, whose order never changes.
class Table {
  constructor(root) {
    const data = dataOf(root);
    this.headings = data.headings;
    this.numeric = data.numeric; // for each column
    this.rows = data.rows;
    this.section = root.closest("section");
    const names = NAME_HEADINGS.map((heading) => this.headings.indexOf(heading));
    this.nameColumn = names.find((column) => column >= 0) ?? 0;

    this.order = ""; // a heading, with "-" before it for a descending order
    this.sorted = []; // all rows, in the order shown
    this.matching = []; // those of them that pass the filter
    this.chosen = null;
    this.onchoose = null;
    this.linkFor = () => null; // from a cell's text; navigation.js sets it

    this.body = root.querySelector("tbody");
    this.scroller = root.querySelector(".scroll");
    this.headers = [...root.querySelectorAll("th")];
    this.headers[this.nameColumn].classList.add("name");

    // A phone leaves out the block, which the name holds, and what is the same in every row.
    this.isSpare = this.headings.map((heading, column) => {
      const isConstant = () => this.rows.every((row) => row[column] === this.rows[0][column]);
      const isUsual = heading === "spectrum" || this.rows[0][column] === "ok";
      const saysLittle = isUsual && isConstant();
      return this.headings.includes("matrix") && (heading === "block" || saysLittle);
    });
    this.headers.forEach((header, column) => header.classList.toggle("spare", this.isSpare[column]));

    this.addFilter(root);
    this.addSortButtons();
    this.scroller.onscroll = () => this.extendNearEnd();
  }

  addFilter(root) {
    this.filter = element("input", {
      type: "search",
      ariaLabel: "Filter the rows",
      placeholder: `Filter: words, or ${exampleFilter(this)}`,
      oninput: () => {
        this.refresh();
        this.saveState();
      },
    });
    this.count = element("span", { className: "quiet count", role: "status" });
    this.hint = element("p", { className: "hint", role: "note" });
    this.tools = element("div", { className: "tools" }, this.filter, this.count, this.hint);
    root.prepend(this.tools);
  }

  addSortButtons() {
    this.headers.forEach((header, column) => {
      const meanings = termsOfHeading(header.textContent).map((term) => term.meaning);
      const title = [...meanings, "Click to sort."].join("\n\n");
      header.replaceChildren(element("button", { title }, header.textContent));
      header.onclick = () => {
        const key = this.sortName(column);
        this.sort(this.order === key ? `-${key}` : key);
        this.chosen = null; // a reader sorts in order to see the first row
        this.refresh();
        this.saveState();
      };
    });
  }

  // What the address calls a column: its heading, or its number if that is blank or repeated.
  sortName(column) {
    const heading = this.headings[column];
    const isOwn = heading !== "" && this.headings.indexOf(heading) === column;
    return isOwn ? heading : String(column + 1);
  }

  // An order that names no column leaves the rows as the page has them.
  sort(order) {
    this.order = order;
    this.sorted = this.rows.map((_, index) => index);
    this.headers.forEach((header, column) => {
      header.ariaSort = null;
      const key = this.sortName(column);
      if (order === key || order === `-${key}`) {
        const direction = order === key ? 1 : -1;
        header.ariaSort = order === key ? "ascending" : "descending";
        const keys = this.rows.map((row) => sortKey(row[column]));
        this.sorted.sort((one, other) => compareKeys(keys[one], keys[other], direction));
      }
    });
  }

  // The changes to the page's address that give this table this state, and no other.
  addressOf(state) {
    const changes = { section: this.section.id };
    for (const key of ["filter", "sort", ...CHOICE_HEADINGS]) {
      changes[`${this.section.id}.${key}`] = state[key] ?? "";
    }
    return changes;
  }

  saveState() {
    const state = { filter: this.filter.value, sort: this.order };
    for (const heading of CHOICE_HEADINGS) {
      state[heading] = this.rows[this.chosen]?.[this.headings.indexOf(heading)];
    }
    updateAddress(this.addressOf(state));
  }

  restoreState(address) {
    const stored = (key) => address.get(`${this.section.id}.${key}`) ?? "";
    this.filter.value = stored("filter");
    this.tools.hidden = this.rows.length < MIN_ROWS_TO_FILTER && this.filter.value === "";
    this.sort(stored("sort"));

    const keys = CHOICE_HEADINGS.filter(stored);
    const isStored = (row) => keys.every((key) => row[this.headings.indexOf(key)] === stored(key));
    this.chosen = keys.length > 0 ? this.rows.findIndex(isStored) : this.firstChoice;
    this.refresh();
  }

  // Applies the filter, and shows the first rows that pass it.
  refresh() {
    const parts = parseFilter(this.filter.value, this);
    this.matching = this.sorted.filter((index) => parts.every(({ test }) => test(this.rows[index])));
    this.hint.textContent = parts.findLast(({ hint }) => hint)?.hint ?? "";

    const matching = this.matching.length.toLocaleString("en");
    const all = this.rows.length.toLocaleString("en");
    this.count.textContent = parts.length ? `${matching} of ${all} rows` : `${all} rows`;

    this.body.replaceChildren();
    this.scroller.scrollTop = 0;
    this.extend();

    if (this.onchoose && this.matching.length > 0) {
      this.choose(this.matching.includes(this.chosen) ? this.chosen : this.matching[0]);
    }
  }

  extendNearEnd() {
    const { scrollTop, clientHeight, scrollHeight } = this.scroller;
    if (scrollTop + 2 * clientHeight > scrollHeight) {
      this.extend();
    }
  }

  // Adds the next rows to the document.
  extend() {
    const shown = this.body.rows.length;
    const next = this.matching.slice(shown, shown + ROWS_AT_ONCE);
    this.body.append(...next.map((index) => this.rowElement(index)));
  }

  rowElement(index) {
    const cells = this.rows[index].map((text, column) => this.cellElement(text, column));
    const row = element("tr", { ariaCurrent: index === this.chosen }, ...cells);
    row.onclick = () => {
      if (this.onchoose) {
        this.choose(index);
        this.saveState();
      }
    };
    return row;
  }

  cellElement(text, column) {
    const link = this.numeric[column] ? null : this.linkFor(text);
    const wraps = IS_PHONE && column === this.nameColumn;
    const parts = wraps ? breakableAtDots(text) : [text];
    const cell = element("td", {}, ...(link ? [link] : parts));
    cell.classList.toggle("spare", this.isSpare[column]);
    cell.classList.toggle("number", this.numeric[column]);
    cell.classList.toggle("name", column === this.nameColumn);
    cell.classList.toggle("prose", this.headings[column] === "message");
    cell.classList.toggle("unusual", this.headings[column] === "unusual" && text !== "");
    cell.classList.toggle("fault", FAULTS.has(text));
    return cell;
  }

  // From now on, calls `onchoose(index)` for a row that is clicked or reached with the arrow keys.
  offerChoice(onchoose, firstChoice) {
    this.onchoose = onchoose;
    this.firstChoice = firstChoice;
    this.scroller.classList.add("choice");
    this.scroller.tabIndex = 0;
    this.scroller.onkeydown = (event) => this.moveChoice(event);
  }

  moveChoice(event) {
    if (event.key !== "ArrowDown" && event.key !== "ArrowUp") {
      return;
    }
    const move = event.key === "ArrowDown" ? 1 : -1;
    const position = this.matching.indexOf(this.chosen) + move;
    if (position < 0 || position >= this.matching.length) {
      return;
    }

    event.preventDefault();
    this.choose(this.matching[position]);
    this.saveState();
  }

  choose(index) {
    this.chosen = index;
    const position = this.matching.indexOf(index);
    while (position >= this.body.rows.length) {
      this.extend();
    }
    for (const [place, row] of [...this.body.rows].entries()) {
      row.ariaCurrent = place === position;
    }
    this.bringIntoView(this.body.rows[position]);
    this.onchoose(index);
  }

  // Scrolls the table alone. scrollIntoView would move the page too.
  bringIntoView(row) {
    const highest = row.offsetTop - this.headers[0].offsetHeight;
    const lowest = row.offsetTop + row.offsetHeight - this.scroller.clientHeight;
    this.scroller.scrollTop = Math.min(highest, Math.max(lowest, this.scroller.scrollTop));
  }
}

// By their sections. navigation.js fills them with rows, once it has read the address.
const tables = new Map();
for (const root of document.querySelectorAll(".table")) {
  tables.set(root.closest("section"), new Table(root));
}
