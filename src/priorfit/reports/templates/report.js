"use strict";
// Adds sorting, search and pagination to each table. Cell text is read, and never parsed as HTML.

// Rows on one page. A table of at most this many rows has no search field or pagination.
const PAGE_SIZE = 15;
const collator = new Intl.Collator("en", { numeric: true });

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

// Return a function that compares two row indices by one column. Missing values sort last.
function createComparator(header, rows, direction) {
  if (header.dataset.ranks === undefined) {
    const texts = rows.map((row) => row.cells[header.cellIndex].textContent);
    return (a, b) => !texts[a] - !texts[b] || direction * collator.compare(texts[a], texts[b]);
  }
  const ranks = header.dataset.ranks.split(" ").map(Number);
  return (a, b) => (ranks[a] < 0) - (ranks[b] < 0) || direction * (ranks[a] - ranks[b]);
}

function enhanceTable(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headers = [...table.tHead.rows[0].cells];
  const textIndices = headers.filter((h) => h.className === "text").map((h) => h.cellIndex);
  const searchTexts = rows.map((row) =>
    textIndices.map((index) => row.cells[index].textContent).join("\n").toLowerCase());
  let order = [...rows.keys()];
  let pageIndex = 0;
  let pageSize = PAGE_SIZE;

  const search = createElement("input", { type: "search", placeholder: "Search" });
  search.setAttribute("aria-label", "Search the table");
  const status = createElement("output", {});
  const [previous, next, showAll] = ["Previous", "Next", "Show all"].map((name) =>
    createElement("button", { type: "button", name }, name));

  function showPage(index) {
    const query = search.value.trim().toLowerCase();
    const matches = order.filter((rowIndex) => searchTexts[rowIndex].includes(query));
    const start = index * pageSize;
    const visibleRows = matches.slice(start, start + pageSize).map((rowIndex) => rows[rowIndex]);
    for (const row of visibleRows) {
      for (const columnIndex of textIndices) row.cells[columnIndex].className = "text";
    }
    body.replaceChildren(...visibleRows);
    const [first, last, count] = [start + 1, start + visibleRows.length, matches.length].map(
      (number) => number.toLocaleString("en"));
    status.textContent = matches.length ? `${first}–${last} of ${count}` : "No row matches";
    previous.disabled = index === 0;
    next.disabled = start + pageSize >= matches.length;
    pageIndex = index;
  }

  function sortRows(header) {
    // The first click sorts text in ascending order, and numbers in descending order.
    const current = header.getAttribute("aria-sort");
    const isAscending = current ? current === "descending" : header.className === "text";
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
    order = [...rows.keys()].sort(createComparator(header, rows, isAscending ? 1 : -1));
    showPage(0);
  }

  for (const header of headers) {
    const onclick = () => sortRows(header);
    header.append(createElement("button", { type: "button", onclick }, ...header.childNodes));
  }
  search.oninput = () => showPage(0);
  previous.onclick = () => showPage(pageIndex - 1);
  next.onclick = () => showPage(pageIndex + 1);
  showAll.onclick = () => {
    pageSize = pageSize === PAGE_SIZE ? rows.length : PAGE_SIZE;
    showAll.textContent = pageSize === PAGE_SIZE ? "Show all" : "Show fewer";
    showPage(0);
  };
  if (rows.length > PAGE_SIZE) {
    const pager = createElement("div", {}, status, previous, next, showAll);
    const controls = textIndices.length ? [search, pager] : [pager];
    table.parentElement.before(createElement("div", { className: "controls" }, ...controls));
  }
  showPage(0);
}

document.querySelectorAll("table").forEach(enhanceTable);
