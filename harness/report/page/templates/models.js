// The view by model: the table of the command `score`, with the best of each level first.

function figureCell(column, figure) {
  if (!figure) return element("td", "number unmeasured", "–");
  const [value, low, high] = figure;
  const end = column.isRate ? (share) => share.toFixed(2) : digits;
  const range = low !== undefined && element("small", "", `${end(low)}–${end(high)}`);
  return element("td", "number", column.isRate ? value.toFixed(3) : ratio(value), range);
}

function modelHeading(className, key, title) {
  const sorts = button(() => go({ rankBy: key, rankReverse: key === view.rankBy && !view.rankReverse ? "1" : "" }), title);
  sorts.dataset.sort = key;
  return element("th", className, sorts);
}

function modelRow(row, columns) {
  const show = () => go({ ...NO_FILTERS, view: "solutions", model: row.isWhole ? "" : row.model }, true);
  const problems = row.problems && element("small", "", `${whole(row.problems)} problem${row.problems > 1 ? "s" : ""}`);
  const counts = element("small", "counts", row.counts.map(([number, name]) => `${whole(number)} ${name}`).join(", "));
  const name = element("th", "name", button(show, ...breakable(row.model)), problems, counts);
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
      return [...(levels.some(Boolean) ? [element("tr", "group", title)] : []), ...own.map((row) => modelRow(row, columns))];
    }),
  );
  $("#no-scores").hidden = rows.length > 0;
}
