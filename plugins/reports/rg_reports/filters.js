// The language of a table's filter. A row must meet every part of it:
//
//   q_proj                 a text that occurs anywhere in the row
//   effective rank>500     a column, by its heading, against a number
//   2<alpha<3              a range
//   type=v_proj            a column against a text, which may be "quoted"; != is the opposite

const RELATION = "<=|>=|!=|==|<|>|=";
const NUMBER = "[-+]?(?:\\d[\\d,]*\\.?\\d*|\\.\\d+)(?:e[-+]?\\d+)?%?";
const WHOLE_NUMBER = new RegExp(`^${NUMBER}$`);

// "1,200", "-0.3 [-0.5, -0.1]" and "inf" all start with a number. NaN if the text does not.
function leadingNumber(text) {
  const plain = text
    .replace(/,(?=\d{3})/g, "")
    .replace("−", "-")
    .replace(/^(-?)inf$/, "$1Infinity");
  return parseFloat(plain);
}

function compareNumbers(left, relation, right) {
  if (left < right) {
    return relation.includes("<") || relation === "!=";
  }
  if (left > right) {
    return relation.includes(">") || relation === "!=";
  }
  return left === right && relation.includes("=") && relation !== "!="; // NaN meets nothing
}

// A name may leave out its first parts, so that "v_proj" is "self_attn.v_proj".
function isNamed(cell, name) {
  const text = cell.toLowerCase();
  return text === name || text.endsWith(`.${name}`) || text.endsWith(` ${name}`);
}

// What a filter calls a column: "tail excess (95%)" is "tail excess".
function columnName(heading) {
  return plainSpelling(heading).replace(/ \([^()]*\)$/, "");
}

// Matches one part of a filter at a time: a comparison of one of these columns, or else a word.
function partPattern(headings) {
  const names = headings
    .filter((heading) => heading !== "")
    .sort((one, other) => other.length - one.length)
    .map((heading) => literally(columnName(heading)).replaceAll(" ", "[ _-]"));
  const name = `(?:${names.join("|")})`;
  const before = `(?<low>${NUMBER})\\s*(?<lowRelation>${RELATION})\\s*`;
  const after = `\\s*(?<relation>${RELATION})\\s*(?<bound>"[^"]*"|[^\\s<>=]\\S*)`;
  const comparison = `(?:${before})?(?<name>${name})(?:${after})?(?=\\s|$)`;
  return new RegExp(`${comparison}|"[^"]*"|\\S+`, "g");
}

function unquoted(text) {
  return text.replace(/^"(.*)"$/, "$1");
}

// Each of the next three functions gives { test, hint } for one part. The hint says what is amiss.

function textPart(text, table) {
  const test = (row) => row.some((cell) => cell.toLowerCase().includes(text));
  if (table.rows.some(test)) {
    return { test };
  }
  if (!/[<>=]/.test(text)) {
    return { test, hint: `No row holds "${text}".` };
  }
  const columns = table.headings.map(columnName).filter(Boolean).join("; ");
  const hint = `Write a column, a sign and a value, as in ${exampleFilter(table)}.`;
  return { test, hint: `"${text}" is not understood. ${hint} The columns are: ${columns}.` };
}

function numberPart(column, table, holds) {
  const test = (row) => holds(leadingNumber(row[column]));
  if (table.rows.some((row) => !Number.isNaN(leadingNumber(row[column])))) {
    return { test };
  }
  return { test, hint: `The column "${table.headings[column]}" holds no numbers.` };
}

function boundPart(column, relation, bound, table) {
  if (WHOLE_NUMBER.test(bound)) {
    const limit = leadingNumber(bound);
    return numberPart(column, table, (number) => compareNumbers(number, relation, limit));
  }
  if (/[<>]/.test(relation)) {
    return { test: () => false, hint: `"${relation}" needs a number after it, not "${bound}".` };
  }

  const name = unquoted(bound);
  const isEqual = (row) => isNamed(row[column], name);
  const test = relation === "!=" ? (row) => !isEqual(row) : isEqual;
  if (table.rows.some(isEqual)) {
    return { test };
  }
  const values = [...new Set(table.rows.map((row) => row[column]))].filter((cell) => cell !== "");
  const examples = values.slice(0, 8).join("; ");
  return { test, hint: `No ${table.headings[column]} is "${name}". Some that are: ${examples}.` };
}

// The parts of a filter, for a table of { headings, numeric, rows }.
function parseFilter(filter, table) {
  const parts = [];
  for (const match of filter.toLowerCase().matchAll(partPattern(table.headings))) {
    const { low, lowRelation, name, relation, bound } = match.groups;
    if (!lowRelation && !relation) {
      parts.push(textPart(unquoted(match[0]), table));
      continue;
    }

    const column = table.headings.map(columnName).indexOf(plainSpelling(name));
    if (lowRelation) {
      const limit = leadingNumber(low);
      parts.push(numberPart(column, table, (number) => compareNumbers(limit, lowRelation, number)));
    }
    if (relation) {
      parts.push(boundPart(column, relation, bound, table));
    }
  }
  return parts;
}

// A comparison that works in this table.
function exampleFilter({ headings, numeric, rows }) {
  if (headings.includes("alpha")) {
    return "2<alpha<3";
  }
  const column = numeric.lastIndexOf(true);
  const row = rows.find((each) => column >= 0 && each[column] !== "");
  if (row) {
    return `${columnName(headings[column])}>=${row[column]}`;
  }
  return `${columnName(headings.at(-1))}="${rows[0].at(-1)}"`;
}
