// Draws what the address says, and turns each control into a change of the address.

let drawn = null; // the view behind the dialog; redrawing it would take the focus from the row that was opened

function draw() {
  const venue = currentVenue();
  if (![...document.querySelectorAll("#board [data-sort]")].some((heading) => heading.dataset.sort === view.sort)) view.sort = "rank";
  if (drawn !== (drawn = JSON.stringify({ ...view, ...CLOSED, on: venue.name, width: innerWidth }))) {
    const byModel = view.view === "models";
    const focus = document.activeElement.dataset.focus; // of a control that is about to be drawn anew
    data.venues.forEach((other, index) => $("#venues").children[index].setAttribute("aria-pressed", other === venue));
    for (const tab of $("#views").children) tab.setAttribute("aria-pressed", (tab.dataset.view === "models") === byModel);
    $("#cpu").hidden = !venue.cpu;
    $("#solutions").hidden = byModel;
    $("#models").hidden = !byModel;
    $("#updated").textContent = `Newest result: ${venue.updated}`;
    drawTotals(venue);
    drawCurve(venue);
    (byModel ? drawModels : drawSolutions)(venue);
    [...document.querySelectorAll("[data-focus]")].find((node) => node.dataset.focus === focus)?.focus({ preventScroll: true });
  }
  drawDetail(venue);
}

function start() {
  const rowsByBoard = JSON.parse($("#rows").textContent).values();
  for (const venue of data.venues) {
    venue.rows = venue.boards.flatMap((board) => rowsByBoard.next().value.map((row) => Object.assign(row, { board })));
    const show = () => go({ ...NO_FILTERS, q: view.q, on: venue.name }, true);
    $("#venues").append(button(show, venue.name, element("small", "", whole(venue.rows.length))));
  }
  for (const tab of $("#views").children) tab.onclick = () => go({ view: tab.dataset.view }, true);
  for (const heading of document.querySelectorAll("#board [data-sort]")) {
    const sort = heading.dataset.sort;
    heading.onclick = () => go({ sort, reverse: sort === view.sort && sort !== "rank" && !view.reverse ? "1" : "", page: "1" });
  }
  for (const [name, id] of Object.entries({ q: "search", problem: "problem", model: "model", verdict: "verdict", kernel: "kernel" })) {
    $(`#${id}`).oninput = (event) => go({ [name]: event.target.value, page: "1" });
  }
  const close = (event) => {
    event.preventDefault();
    go(CLOSED, true);
  };
  $("#detail").oncancel = $("#detail form").onsubmit = close;
  $("#detail").onclose = () => opened && !$("#detail").open && go(CLOSED, true); // a browser may close it without asking
  // Only a whole click outside closes it: not a selection that ends there, nor the second half of the double click that opened it.
  const isOutside = ({ clientX: x, clientY: y }) => {
    const box = $("#detail").getBoundingClientRect();
    return x < box.left || x > box.right || y < box.top || y > box.bottom;
  };
  let beganOutside = false;
  $("#detail").onpointerdown = (event) => void (beganOutside = isOutside(event));
  $("#detail").onclick = (event) => void (beganOutside && event.detail === 1 && isOutside(event) && close(event));
  $("#under-the-floor").textContent = data.underTheFloor;
  $("main").hidden = false;
  window.onresize = draw;
  window.onhashchange = readAddress;
  readAddress();
}

if (data.venues.length) start();
