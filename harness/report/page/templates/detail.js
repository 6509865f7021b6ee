// One solution, in a dialog.

const lines = {}; // of the details and of the texts, one for each row that has them; only an opened one is parsed
let opened = null;

function pieceOf(kind, row) {
  lines[kind] ??= $(`#${kind}`).textContent.split("\n");
  return lines[kind][row.place] ? JSON.parse(lines[kind][row.place]) : null;
}

function timingTable([titles, ...rows]) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const body = element("tbody", "", ...rows.map((cells) => line("td", cells)));
  return element("div", "scroll", element("table", "", element("thead", "", line("th", titles.map(capitalised))), body));
}

// `marked` counts from 1. With `firstNumber`, the lines are numbered from there.
function listing(text, className, marked, firstNumber) {
  const all = text.split("\n");
  const before = marked > 1 && `${all.slice(0, marked - 1).join("\n")}\n`;
  const after = marked < all.length && `\n${all.slice(marked).join("\n")}`;
  const body = marked <= all.length ? [before, element("mark", "", all[marked - 1]), after] : [text];
  const numbers = firstNumber && text.trimEnd().split("\n").map((_, index) => index + firstNumber).join("\n");
  return element("div", "code", numbers && element("pre", "lines", numbers), element("pre", className, ...body));
}

function failingLine([number, text], hasSource) {
  const jump = hasSource && button(() => $("pre.source mark")?.scrollIntoView({ block: "center" }), "Show it in the source");
  return [element("h3", "", `Failing line: ${number}`, jump), listing(text, "failing", undefined, number)];
}

function fillDetail(row, venue) {
  const [detail, texts] = [pieceOf("details", row), pieceOf("texts", row)];
  const section = (title, content) => (content ? [element("h3", "", title), content] : []);
  const scores = [
    row.score && `${ratio(row.score[0])} eager`,
    row.time && duration(row.time[0]),
    row.other && `${venue.otherTitle} ${ratio(row.other[0])}`,
    row.compile && `${ratio(row.compile[0])} torch.compile`,
    row.floor && `${ratio(row.floor[0])} the floor’s time`,
    row.kernel === "unused" && "No kernel of its own",
  ];
  const remarks = [detail?.reason ?? row.reason, ...(detail?.remarks ?? []), ...row.board.audit, isUnderTheFloor(row) && data.underTheFloor];
  const facts = Object.entries(detail?.facts ?? {}).flatMap(([name, text]) => [element("dt", "", name), element("dd", "", text)]);
  const missing = `Its ${detail ? "" : "details, "}source and log are left out, to keep this page small. Its record under records/ has them.`;
  $("#title").textContent = `${row.board.problem} / ${row.solution}`;
  $("#content").replaceChildren(
    element("p", "", pill(row.verdict), "  ", [...scores, ...flags(row.board)].filter(Boolean).join(" · ")),
    ...remarks.filter(Boolean).map((remark) => element("p", "", remark)),
    ...section("First error in the log", detail?.error && listing(detail.error, "error")),
    ...(detail?.line ? failingLine(detail.line, Boolean(texts?.source)) : []),
    ...section(venue.timeTitle, detail?.timings && timingTable(detail.timings)),
    ...section("About this result", facts.length && element("dl", "", ...facts)),
    ...section("Source", texts?.source && listing(texts.source, "source", detail.line?.[0], 1)),
    ...section("Log", texts?.log && listing(texts.log, "log", texts.errorLine)),
    ...(texts ? [] : [element("p", "notice", missing)]),
  );
}

function drawDetail(venue) {
  const isOpen = ({ solution, board }) =>
    solution === view.open && board.problem === view.of && (view.version ? board.version === view.version : !board.outdated);
  const row = (view.open && venue.rows.find(isOpen)) || null;
  const lacksRow = view.open && !row && `These results have no row for ${view.of} / ${view.open} here. It may have been deleted, or judged under other settings.`;
  const lacksTab = view.on && view.on !== venue.name && `These results have no tab “${view.on}”, so this is the newest.`;
  const gone = [lacksTab, lacksRow].filter(Boolean).join(" ");
  Object.assign($("#gone"), { textContent: gone, hidden: !gone });
  if (row === opened) return;
  opened = row;
  if (!row) return $("#detail").close();
  fillDetail(row, venue);
  if (!$("#detail").open) $("#detail").showModal();
  $("#detail").scrollTop = 0;
}
