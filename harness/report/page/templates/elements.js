"use strict";
// The page's data, and functions that create its elements. Users' text only ever enters the page as text nodes.

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const byName = new Intl.Collator("en", { numeric: true }).compare; // 2 before 10

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function button(action, ...children) {
  const node = element("button", "", ...children);
  node.onclick = action;
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

const whole = (value) => Math.round(value).toLocaleString("en");
const digits = (value) => (value >= 99.95 ? whole(value) : value.toPrecision(3));
const ratio = (value) => `${digits(value)}×`;
const duration = (us) => (us >= 1e6 ? `${digits(us / 1e6)} s` : us >= 1e3 ? `${digits(us / 1e3)} ms` : `${digits(us)} µs`);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const speedupRange = (low, high) => (high > data.widestInterval * low ? "–" : `${digits(low)}–${digits(high)}`);
const percent = (share) => `${Math.round(100 * share)}%`;
const pill = (verdict) => element("span", `pill ${verdict}`, verdict);

// A long name breaks after a slash or an underscore, and not in the middle of a word.
const breakable = (name) => name.split(/(?<=[/_])/).flatMap((part, index) => (index ? [element("wbr"), part] : [part]));

function flags(board) {
  return [board.outdated && `older version ${board.version}`, board.audit.length && "fails its audit"].filter(Boolean);
}

// Marks the heading that a table is sorted by.
function markOrder(table, key, descending) {
  for (const heading of table.querySelectorAll("[data-sort]")) {
    if (heading.dataset.sort === key) heading.parentNode.setAttribute("aria-sort", descending ? "descending" : "ascending");
    else heading.parentNode.removeAttribute("aria-sort");
  }
}
