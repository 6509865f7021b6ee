// The view's state is kept in the URL's fragment, by names and not positions, so that links survive new results.

const DEFAULTS = {
  on: "", // the card and settings
  view: "solutions",
  q: "", problem: "", model: "", verdict: "", kernel: "",
  sort: "rank", reverse: "", page: "1",
  rankBy: "fast_1", rankReverse: "", // of the models
  open: "", of: "", version: "", // a solution, its problem, and that problem's version if it is an older one
};
const NO_FILTERS = { q: "", problem: "", model: "", verdict: "", kernel: "", page: "1" };
const CLOSED = { open: "", of: "", version: "" };
const view = {};

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(DEFAULTS)) view[name] = given.get(name) ?? value;
  draw();
}

// With `isStep`, the browser's Back button undoes the change. What changes nothing is no step.
function go(changes, isStep = false) {
  const before = JSON.stringify(Object.assign(view, { on: currentVenue().name }));
  const after = JSON.stringify(Object.assign(view, opened ? {} : CLOSED, changes)); // forgets a link's row that is gone
  const chosen = Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]);
  draw();
  history[isStep && after !== before ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(chosen)}`);
}

function currentVenue() {
  return data.venues.find(({ name }) => name === view.on) ?? data.venues.reduce((a, b) => (b.updated > a.updated ? b : a));
}
