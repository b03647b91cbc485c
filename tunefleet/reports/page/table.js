// A table that sorts and pages. Only one page is in the document, and every cell is set as text.
"use strict";

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

const inOrder = new Intl.Collator("en", { numeric: true }).compare;

// Holds the rows that `show` was given, and the page, sort order and selected row that the reader's clicks set.
class Table {
  // A column is {title, field, numeric, style, show}. `style` is a CSS class, or a function that gives one for a row,
  // and `show` formats a value. `size` is the rows on a page. With `choose`, rows can be selected, which calls it.
  constructor(id, columns, { size = 15, choose = null } = {}) {
    this.root = document.getElementById(id);
    this.columns = columns;
    this.size = size;
    this.choose = choose;
    this.rows = [];
    this.page = 0;
    this.sortField = null;
    this.sign = 1; // 1 for ascending, -1 for descending
    this.chosen = null;
  }

  show(rows) {
    this.rows = [...rows];
    this.page = 0;
    this.sort();
    this.draw();
  }

  // Blank cells come last in either direction.
  sort() {
    if (!this.sortField) return;
    const blank = (value) => value === null || value === "";
    this.rows.sort((first, second) => {
      const [a, b] = [first[this.sortField], second[this.sortField]];
      if (blank(a) || blank(b)) return blank(a) - blank(b);
      return this.sign * (typeof a === "number" ? a - b : inOrder(a, b));
    });
  }

  heading(column) {
    const cell = element("th", column.numeric ? "number" : "");
    const button = cell.appendChild(element("button", "", column.title));
    if (this.sortField === column.field) cell.setAttribute("aria-sort", this.sign > 0 ? "ascending" : "descending");
    button.onclick = () => {
      this.sign = this.sortField === column.field ? -this.sign : 1;
      this.sortField = column.field;
      this.show(this.rows);
      this.root.querySelector("[aria-sort] button").focus();
    };
    return cell;
  }

  line(row, columns) {
    const line = element("tr");
    for (const { field, style = "", show = String, numeric } of columns) {
      const className = `${typeof style === "function" ? style(row) : style} ${numeric ? "number" : ""}`;
      line.append(element("td", className.trim(), row[field] === null ? "" : show(row[field])));
    }
    if (this.choose) {
      line.tabIndex = 0;
      if (row === this.chosen) line.setAttribute("aria-current", "true");
      line.onclick = () => {
        this.root.querySelector("[aria-current]")?.removeAttribute("aria-current");
        line.setAttribute("aria-current", "true");
        this.chosen = row;
        this.choose(row);
      };
      // A handler that returns false cancels the key's default action, so this one returns nothing: Tab must work.
      line.onkeydown = (event) => {
        if (event.key === "Enter") line.click();
      };
    }
    return line;
  }

  pager(start, end) {
    const pager = element("div", "pager");
    for (const [label, step, possible] of [["Previous", -1, start > 0], ["Next", 1, end < this.rows.length]]) {
      const button = pager.appendChild(element("button", "", label));
      button.disabled = !possible;
      button.onclick = () => {
        this.page += step;
        this.draw();
        // Drawing has replaced the buttons, so the focus moves to the new one.
        this.root.querySelectorAll(".pager button")[step > 0 ? 1 : 0].focus();
      };
    }
    pager.append(element("span", "", `${start + 1} to ${end} of ${this.rows.length.toLocaleString("en")}`));
    return pager;
  }

  draw() {
    if (!this.root) return;
    if (!this.rows.length) {
      this.root.replaceChildren(element("p", "quiet", "None."));
      return;
    }
    // Columns that are empty throughout are left out. One with `unlessShared` goes above the table if it has one value.
    const filled = this.columns.filter(({ field }) => this.rows.some((row) => row[field] || row[field] === 0));
    const shared = filled.filter(({ field, unlessShared }) => unlessShared && this.rows.every((row) => row[field] === this.rows[0][field]));
    const columns = filled.filter((column) => !shared.includes(column));
    const caption = element("p", "quiet", shared.map(({ field }) => this.rows[0][field]).join(" · "));
    const start = this.page * this.size;
    const end = Math.min(start + this.size, this.rows.length);
    const scroll = element("div", "scroll");
    const table = scroll.appendChild(element("table"));
    table.createTHead().insertRow().append(...columns.map((column) => this.heading(column)));
    table.createTBody().append(...this.rows.slice(start, end).map((row) => this.line(row, columns)));
    this.root.replaceChildren(caption, scroll, ...(this.rows.length > this.size ? [this.pager(start, end)] : []));
  }
}
