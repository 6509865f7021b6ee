// The totals and the fast_p curve.

function drawTotals(venue) {
  const rows = venue.rows.filter((row) => !row.board.outdated);
  const totals = [
    ["Problems", whole(new Set(rows.map((row) => row.board)).size)],
    ["Solutions", whole(rows.length)],
    ["Correct", whole(rows.filter((row) => row.verdict === "correct").length)],
    ["Best of each vs eager", venue.best ? ratio(venue.best) : "–"],
  ];
  Object.assign($("#not-scored"), { textContent: venue.leftOut, hidden: !venue.leftOut });
  $("#totals").replaceChildren(
    ...totals.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
  );
}

function drawCurve(venue) {
  const svg = $("#curve");
  const points = venue.curve;
  svg.replaceChildren();
  svg.onpointermove = svg.onpointerleave = null;
  $("#reading").textContent = "No solution here can be scored.";
  if (!points.length) return;

  const { width, height } = svg.getBoundingClientRect();
  const end = points.at(-1)[0];
  const x = (p) => 38 + ((width - 52) * p) / end;
  const y = (share) => 10 + (height - 34) * (1 - share);
  for (const step of [0, 0.25, 0.5, 0.75, 1]) {
    svg.append(
      shape("line", { class: "grid", x1: x(0), x2: x(end), y1: y(step), y2: y(step) }),
      shape("text", { x: x(0) - 6, y: y(step) + 4, "text-anchor": "end" }, percent(step)),
      shape("text", { x: x(step * end), y: height - 6, "text-anchor": "middle" }, `${step * end}×`),
    );
  }
  const trace = points.map(([p, share], i) => `${x(p)},${y(points[i - 1]?.[1] ?? share)} ${x(p)},${y(share)}`).join(" ");
  const dot = shape("circle", { r: 5 });
  svg.append(
    shape("polygon", { class: "area", points: `${x(0)},${y(0)} ${trace} ${x(end)},${y(0)}` }),
    shape("polyline", { class: "trace", points: trace }),
    dot,
  );
  const read = (across) => {
    const distance = ([p]) => Math.abs(x(p) - across);
    const [p, share] = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    dot.setAttribute("cx", x(p));
    dot.setAttribute("cy", y(share));
    $("#reading").textContent = `${percent(share)} of problems are solved at over ${ratio(p)} eager`;
  };
  svg.onpointermove = (event) => read(event.clientX - svg.getBoundingClientRect().left);
  svg.onpointerleave = () => read(x(1));
  read(x(1));
}
