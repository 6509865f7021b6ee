// The view by model: the table of the command `score`, with the best of each level first.

function figureCell(column, figure) {
  if (!figure) return element("td", "number unmeasured", "–");
  const [value, low, high] = figure;
  const range = low !== undefined && element("small", "", column.isRate ? `${low.toFixed(2)}–${high.toFixed(2)}` : speedupRange(low, high));
  return element("td", "number", column.isRate ? value.toFixed(3) : ratio(value), range);
}

function modelHeading(className, key, title) {
  const sorts = button(() => go({ rankBy: key, rankReverse: key === view.rankBy && !view.rankReverse ? "1" : "" }), title);
  sorts.dataset.sort = key;
  sorts.dataset.focus = `heading ${key}`;
  return element("th", className, sorts);
}

// The models' places by one column. As among solutions, a model ties with the group above unless one of that is surely ahead.
function placesBy(column, rows) {
  const ranked = rows.filter((row) => !row.isWhole && row.cells[column]).sort((a, b) => b.cells[column][0] - a.cells[column][0]);
  const groups = [];
  for (const row of ranked) {
    const joins = groups.at(-1)?.every((above) => !(above.cells[column][1] > row.cells[column][2]));
    if (joins) groups.at(-1).push(row);
    else groups.push([row]);
  }
  const place = (group) => `${ranked.indexOf(group[0]) + 1}${group.length > 1 ? "= tie" : ""}`;
  return new Map(ranked.length > 1 ? groups.flatMap((group) => group.map((row) => [row, place(group)])) : []);
}

function modelRow(row, columns, place) {
  const show = () => {
    go({ ...NO_FILTERS, view: "solutions", model: row.isWhole ? "" : row.model }, true);
    ($("#model").hidden ? $("#search") : $("#model")).focus(); // its own button is now hidden
  };
  const link = button(show, ...breakable(row.model));
  link.dataset.focus = `model ${row.level} ${row.model}`;
  const tried = row.tried && element("small", "tried", `${whole(row.tried)} of ${whole(Math.max(row.problems, row.tried))} tried`);
  const counts = row.tried && element("small", "counts", `${whole(row.unjudged)} unjudged, ${whole(row.fragile)} fragile`);
  const name = element("th", "name", place && element("small", "place", place), link, tried, counts);
  return element("tr", "model", name, ...columns.map((column, index) => figureCell(column, row.cells[index])));
}

function drawModels({ scores: { columns, rows } }) {
  const placeOf = (name) => columns.findIndex((column) => column.name === name);
  const figure = (row, name) => row.cells[placeOf(name)]?.[0] ?? null;
  const direction = view.rankReverse ? -1 : 1;
  const order = (first, second) => {
    if (view.rankBy === "model") return direction * byName(first.model, second.model);
    const [a, b] = [figure(first, view.rankBy), figure(second, view.rankBy)];
    return (a === null) - (b === null) || direction * (b - a) || figure(second, "geometric_mean") - figure(first, "geometric_mean");
  };
  const levels = [...new Set(rows.map((row) => row.level))];
  const headings = columns.map((column) => modelHeading("number", column.name, column.title));
  $("#scores thead").replaceChildren(element("tr", "", modelHeading("name", "model", "Model"), ...headings));
  markOrder($("#scores"), view.rankBy, (view.rankBy === "model") === Boolean(view.rankReverse));
  $("#scores tbody").replaceChildren(
    ...levels.flatMap((level) => {
      const title = element("th", "", element("span", "", level ? `Level ${level}` : "Other solutions"));
      title.colSpan = columns.length + 1;
      const own = rows.filter((row) => row.level === level).sort((a, b) => a.isWhole - b.isWhole || order(a, b));
      const places = placesBy(placeOf(view.rankBy), own);
      return [...(levels.some(Boolean) ? [element("tr", "group", title)] : []), ...own.map((row) => modelRow(row, columns, places.get(row)))];
    }),
  );
  $("#no-scores").hidden = rows.length > 0;
}
