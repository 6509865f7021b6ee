// The table of solutions: its filters, its order and its bars.

const PAGE_ROWS = 100;
const FAILURES = "failures";
const ASCENDING = ["rank", "solution", "verdict", "time", "floor"]; // the others have their best at the top when descending
const NO_FAILURE = ["correct", "fragile", "needs_gpu"];

const modelOf = (row) => row.model ?? row.solution;
const isUnderTheFloor = (row) => row.floor?.[0] < 1;

// A word may stand anywhere in a name, or start a word of the verdict, the reason or a caution. A verdict's own name
// finds that verdict alone, unless the whole search is a phrase of the reason, such as "invalid argument".
function searchFor(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const starts = words.map((word) => new RegExp(`${/^[a-z]/.test(word) ? "(?<![a-z])" : ""}${word.replace(/[^\w]/g, "\\$&")}`));
  return (row) => {
    row.names ??= `${row.board.problem} ${row.solution} ${row.model ?? ""}`.toLowerCase();
    row.prose ??= [row.verdict, row.reason, ...(row.cautions ?? []), row.kernel === "unused" ? "no kernel of its own" : ""].join(" ");
    const prose = row.prose.toLowerCase();
    const isPhrase = words.length > 1 && prose.slice(row.verdict.length).includes(words.join(" "));
    return words.every((word, index) =>
      data.verdicts.includes(word) && !isPhrase
        ? row.verdict === word
        : row.names.includes(word) || starts[index].test(prose) || (word.length > 3 && row.reason?.includes(capitalised(word))), // ValueError
    );
  };
}

function selected(venue) {
  const isFound = view.q.trim() ? searchFor(view.q) : () => true;
  const rows = venue.rows.filter(
    (row) =>
      (!view.problem || row.board.problem === view.problem) &&
      (!view.model || modelOf(row) === view.model) &&
      (!view.verdict || (view.verdict === FAILURES ? !NO_FAILURE.includes(row.verdict) : row.verdict === view.verdict)) &&
      (!view.kernel || row.kernel === view.kernel) &&
      isFound(row),
  );
  if (view.sort === "rank") return rows;
  const key = (row) =>
    view.sort === "solution" ? row.solution : view.sort === "verdict" ? data.verdicts.indexOf(row.verdict) : (row[view.sort]?.[0] ?? null);
  const compare = view.sort === "solution" ? byName : (a, b) => a - b;
  const direction = isDescending() ? -1 : 1;
  return rows.sort((first, second) => {
    const [a, b] = [key(first), key(second)];
    // An older version's rows are never mixed in with the current ones, and rows without the figure go last.
    return first.board.outdated - second.board.outdated || (a === null) - (b === null) || direction * compare(a, b);
  });
}

const isDescending = () => ASCENDING.includes(view.sort) === Boolean(view.reverse);

function groupRow(board) {
  const marks = flags(board).map((flag) => element("span", "pill flag", flag));
  const remarks = [...board.audit, board.onOneEagerTime && data.oneEagerTime].filter(Boolean);
  const cell = element("th", "", board.problem, ...marks, ...remarks.map((text) => element("small", "", text)));
  cell.colSpan = [...$("#board thead tr").cells].filter((heading) => heading.offsetParent).length;
  return element("tr", "group", cell);
}

function numberCell(className, interval) {
  const [value, low, high] = interval ?? [];
  const range = low !== undefined && element("small", "", speedupRange(low, high));
  return element("td", `number ${className}`, interval && ratio(value), range);
}

function floorCell(row) {
  const cell = numberCell("vs-floor", row.floor);
  if (isUnderTheFloor(row)) {
    cell.append(element("small", "caution", "under the floor"));
    cell.title = data.underTheFloor;
  }
  return cell;
}

// The bars share a logarithmic scale, so that one row at 100x does not flatten the others.
function scaleOf(rows) {
  const values = rows.flatMap((row) => (row.score ? [row.score[0], row.compileMark ?? 1] : []));
  const least = Math.max(-4, Math.floor(Math.log2(Math.min(1, ...values) / 1.4)));
  const most = Math.log2(1.1 * Math.max(2, ...values));
  const at = (value) => Math.min(100, Math.max(0, (100 * (Math.log2(value) - least)) / (most - least)));
  const step = Math.ceil((most - least) / 5);
  const ticks = [];
  for (let power = step * Math.ceil(least / step); power <= most; power += step) ticks.push(2 ** power);
  return { at, ticks };
}

function positioned(node, scale, from, to) {
  node.style.left = `${scale.at(from)}%`;
  if (to !== undefined) node.style.width = `${scale.at(to) - scale.at(from)}%`;
  return node;
}

function bar(row, scale) {
  if (!row.score) return null;
  const mark = (className, from, to) => positioned(element("i", className), scale, from, to);
  const [value, low, high] = row.score;
  const marks = [mark(`fill ${row.verdict}`, 0, value), mark("span", low, high), mark("eager", 1)];
  return element("div", "bar", ...marks, row.compileMark && mark("compile", row.compileMark));
}

function entryRow(row, scale) {
  const link = element("button", "", ...breakable(row.solution));
  link.dataset.focus = `row ${row.place}`;
  const name = element(
    "td",
    "name",
    link,
    view.sort !== "rank" && element("small", "", [row.board.problem, ...flags(row.board)].join(" · ")),
    row.reason && element("small", "reason", row.reason),
    row.kernel === "unused" && element("small", "caution", "No kernel of its own"),
    row.workloads && element("small", "workloads", row.workloads),
    row.byWall && element("small", "caution", "By the wall clock"),
    row.cautions && element("small", "caution", `Caution: ${row.cautions.join(", ")}`),
  );
  const node = element(
    "tr",
    "entry",
    element("td", "rank", row.rank),
    name,
    element("td", "verdict", pill(row.verdict)),
    numberCell("score", row.score),
    element("td", "plot wide", bar(row, scale)),
    element("td", "number time", row.time && duration(row.time[0])),
    numberCell("other", row.other),
    numberCell("train", row.train),
    numberCell("eval", row.eval),
    numberCell("vs-compile", row.compile),
    floorCell(row),
  );
  node.onclick = (event) => {
    const selection = getSelection();
    if (event.target !== link && !selection.isCollapsed && node.contains(selection.anchorNode)) return; // its text is being copied
    go({ open: row.solution, of: row.board.problem, version: row.board.outdated ? row.board.version : "" }, true);
  };
  return node;
}

// A filter value from the URL stays in the list even if no row has it, so that it is clear why the table is empty.
function offer(name, everything, choices) {
  const chosen = view[name] && !choices.some(([value]) => value === view[name]) ? [[view[name]]] : [];
  const options = [["", everything], ...choices, ...chosen];
  const menu = $(`#${name}`);
  if (menu.offered !== (menu.offered = JSON.stringify(options))) {
    menu.replaceChildren(...options.map(([value, title]) => new Option(title ?? value, value)));
  }
  menu.value = view[name];
  menu.hidden = options.length === 1;
}

function drawFilters(venue) {
  const each = (values) => [...new Set(values)].map((value) => [value]);
  const verdicts = data.verdicts.filter((name) => venue.rows.some((row) => row.verdict === name));
  if ($("#search").value !== view.q) $("#search").value = view.q;
  offer("problem", "All problems", each(venue.boards.map((board) => board.problem)));
  offer("model", "All models", each(venue.scores.rows.filter((row) => !row.isWhole).map((row) => row.model).sort(byName)));
  offer("verdict", "All verdicts", [[FAILURES, "All failures"], ...each(verdicts)]);
  offer("kernel", "Any kernel", [["used", "With a kernel of its own"], ["unused", "No kernel of its own"]]);
}

function drawSolutions(venue) {
  drawFilters(venue);
  for (const figure of ["other", "compile", "floor"]) $("#board").classList.toggle(`no-${figure}`, !venue.rows.some((row) => row[figure]));
  $("#board [data-sort=time]").textContent = capitalised(venue.shortTimeTitle);
  $("#board [data-sort=other]").textContent = capitalised(venue.otherTitle);
  $("#clock").textContent = venue.timeTitle;
  markOrder($("#board"), view.sort, isDescending());
  const all = selected(venue);
  const page = Math.max(1, Math.min(parseInt(view.page, 10) || 1, Math.ceil(all.length / PAGE_ROWS)));
  const first = (page - 1) * PAGE_ROWS;
  const rows = all.slice(first, first + PAGE_ROWS);
  const scale = scaleOf(rows);
  const tick = (value) => positioned(element("span", "", value < 1 ? `1/${1 / value}` : `${whole(value)}×`), scale, value);
  $("#axis").replaceChildren(...(rows.some((row) => row.score) ? scale.ticks.map(tick) : []));
  $("#board tbody").replaceChildren(
    ...rows.flatMap((row, index) => {
      const startsGroup = view.sort === "rank" && row.board !== rows[index - 1]?.board;
      return startsGroup ? [groupRow(row.board), entryRow(row, scale)] : [entryRow(row, scale)];
    }),
  );
  $("#under-the-floor").hidden = !rows.some(isUnderTheFloor);
  $("#range").textContent = rows.length ? `${whole(first + 1)}–${whole(first + rows.length)} of ${whole(all.length)}` : "No solution matches.";
  for (const [selector, step, isLast] of [["#previous", -1, page === 1], ["#next", 1, first + PAGE_ROWS >= all.length]]) {
    Object.assign($(selector), { disabled: isLast, hidden: all.length <= PAGE_ROWS });
    $(selector).onclick = () => {
      go({ page: String(page + step) });
      if ($(selector).disabled) $(step > 0 ? "#previous" : "#next").focus({ preventScroll: true });
      $(".filters").scrollIntoView();
    };
  }
}
