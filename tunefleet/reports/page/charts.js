// The report's charts. Plotly reads its labels as markup, so all text from the store goes through `escapeMarkup`.
// A `row` is a winner, as `overview.py` writes it, and `chosen` is the row that is selected in the table.
"use strict";

const escapeMarkup = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const rowColour = (row, chosen) => colour(row === chosen ? "accent" : "quiet");
const MAX_LINES = 24;
const MAX_BARS = 40; // More shapes than this are drawn as points.
const MAX_PARAMETERS = 12;
const MAX_KERNELS = 24;
const MAX_NAME = 48; // characters

// Draws a chart in the page's colours. `x` and `y` are axis settings, and `empty` is shown if there is no data.
function plot(id, traces, { x = {}, y = {}, empty = "Nothing to show.", ...more } = {}) {
  const blank = !traces.some((trace) => trace.x.length);
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("line"), automargin: true, visible: !blank };
  const layout = {
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { color: colour("quiet"), size: 11, family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "closest",
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, ...y },
    ...more,
    ...(blank && { annotations: [{ text: empty, showarrow: false, xref: "paper", yref: "paper" }], shapes: [] }),
  };
  document.getElementById(id).classList.toggle("blank", blank);
  Plotly.react(id, traces, layout, { displayModeBar: false, responsive: true });
}

// At most `count` rows, spread evenly, plus the chosen one.
function sample(rows, chosen, count) {
  const step = Math.ceil(rows.length / count);
  return rows.filter((row, index) => index % step === 0 || row === chosen);
}

// Axis labels for keys: each tick has the values of the fields in which the keys differ, and the title has their names.
function keyAxisLabels(rows) {
  const words = rows.map((row) => row.key.split(" "));
  const shared = new Set((words[0] ?? []).filter((word) => words.every((other) => other.includes(word))));
  const fields = words.map((own) => own.filter((word) => words.length === 1 || !shared.has(word)).map((word) => word.split("=")));
  const joined = (own, part) => escapeMarkup(own.map((field) => field.at(part)).join(", "));
  return { ticktext: fields.map((own) => joined(own, -1)), title: { text: joined(fields[0] ?? [], 0), standoff: 6 } };
}

// A bar for each of a program's kernels, the largest `field` on top. `label` gives the text beside a row's bar.
function rankingChart(id, rows, field, label, colourName) {
  const top = rows.filter((row) => row[field] > 0).sort((a, b) => b[field] - a[field]).slice(0, MAX_KERNELS).reverse();
  const y = top.map((_, index) => index);
  const x = top.map((row) => row[field]);
  const trace = {
    type: "bar", orientation: "h", x, y,
    text: top.map(label), textposition: "outside", cliponaxis: false,
    hovertext: top.map((row) => `${escapeMarkup(row.kernel)}<br>${row.calls.toLocaleString("en")} calls`), hoverinfo: "text",
    marker: { color: colour(colourName) },
  };
  document.getElementById(id).style.height = `${40 + 22 * Math.max(3, Math.min(rows.length, MAX_KERNELS))}px`;
  plot(id, [trace], {
    x: { range: [0, 1.4 * Math.max(...x, 0)], showticklabels: false, showgrid: false },
    y: { tickvals: y, ticktext: top.map((row) => escapeMarkup(shortName(row.kernel).slice(-MAX_NAME))), showgrid: false, zeroline: false, ticklabelstandoff: 6 },
    empty: "No saving was measured.",
  });
}

// Each shape's speedup over the baseline.
function speedChart(rows, chosen) {
  const timed = rows.filter((row) => row.baseline);
  const few = timed.length <= MAX_BARS;
  const x = timed.map((_, index) => index + 1);
  const trace = {
    ...(few ? { type: "bar" } : { mode: "markers" }),
    x,
    y: timed.map((row) => row.baseline),
    hovertext: timed.map((row) => `${escapeMarkup(row.key)}: ${row.baseline}×`),
    hoverinfo: "text",
    marker: {
      color: timed.map((row) => rowColour(row, chosen)),
      opacity: timed.map((row) => (row === chosen ? 1 : 0.45)),
      size: timed.map((row) => (row === chosen ? 11 : 4)),
    },
  };
  const baselineMark = { type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { width: 1, dash: "dash", color: colour("ink") } };
  plot("speed", [trace], {
    x: few ? { tickvals: x, ...keyAxisLabels(timed) } : { title: { text: "shapes, in the table's first order" } },
    y: { ticksuffix: "×", rangemode: "tozero" },
    shapes: [baselineMark],
    empty: "This workload has no baseline.",
  });
}

// A line for each row of a sample, with the chosen one highlighted and on top. `trace` gives a row's points.
function lineTraces(rows, chosen, trace) {
  const shown = sample(rows, chosen, MAX_LINES).sort((a, b) => (a === chosen) - (b === chosen));
  return shown.map((row) => {
    const { line, ...own } = trace(row);
    const style = { color: rowColour(row, chosen), width: row === chosen ? 2.5 : 1, ...line };
    return { mode: "lines+markers", marker: { size: 4 }, opacity: row === chosen ? 1 : 0.45, hoverinfo: "text", line: style, ...own };
  });
}

// Each shape's time in every job, against its first. A large marker is an alarm or a change of winner.
// An item of `row.history` is [job, time, reason, alarm], and `startTimes` says when each job began.
function historyChart(rows, chosen, startTimes) {
  const trace = (row) => ({
    x: row.history.map(([job]) => startTimes[job]),
    y: row.history.map(([, time]) => time / row.history[0][1] - 1),
    hovertext: row.history.map(([job, time, ...notes]) => `${escapeMarkup(row.key)}<br>job ${job}: ${time} µs, ${notes.join(" ")}`),
    marker: {
      size: row.history.map(([, , reason, alarm]) => (alarm || !["kept", "new"].includes(reason) ? 9 : 4)),
      color: row.history.map(([, , , alarm]) => (alarm === "regression" ? colour("bad") : rowColour(row, chosen))),
    },
  });
  const traces = lineTraces(rows.filter((row) => row.history.length > 1), chosen, trace);
  const paddedValues = traces.flatMap((each) => each.y.map((value) => value * 1.15));
  const range = [Math.min(-0.05, ...paddedValues), Math.max(0.05, ...paddedValues)];
  plot("nights", traces, { x: { type: "date" }, y: { tickformat: "+.0%", range }, empty: "There is only one night so far." });
}

// How each search's best time so far approached its final best.
function progressChart(rows, chosen) {
  const trace = (row) => ({
    x: row.progress.map(([spent]) => spent),
    y: row.progress.map(([, time]) => time / row.progress.at(-1)[1]),
    hovertext: row.progress.map(([spent, time]) => `${escapeMarkup(row.key)}<br>${time} µs after ${spent} s`),
    line: { shape: "hv" },
  });
  const x = { title: { text: "seconds of compiling and measuring" }, rangemode: "tozero" };
  const traces = lineTraces(rows, chosen, trace);
  const range = [0.97, 1.05 * Math.max(1.2, ...traces.flatMap((each) => each.y))].map(Math.log10);
  plot("progress", traces, { x, y: { type: "log", range, ticksuffix: "×", tickformat: ".3~r" } });
}

// The parameters of one kernel on one device model, by how much a worse value slows it down.
function parametersChart(group) {
  const top = group.parameters.slice(0, MAX_PARAMETERS).reverse();
  const y = top.map((_, index) => index);
  const trace = { type: "bar", orientation: "h", x: top.map(([, cost]) => cost), y, hoverinfo: "x", marker: { color: colour("accent") } };
  plot("parameters", [trace], {
    x: { tickformat: "+.1~%" },
    y: { tickvals: y, ticktext: top.map(([name]) => escapeMarkup(name)), showgrid: false },
    empty: "No parameter has passed with two values.",
  });
}

// The hours on devices for each day, stacked by device model.
function hoursChart(rows) {
  const traces = [...new Set(rows.map((row) => row.device))].map((device) => {
    const own = rows.filter((row) => row.device === device);
    return { type: "bar", name: escapeMarkup(device), x: own.map((row) => row.day), y: own.map((row) => row.hours), width: 0.6 };
  });
  const days = [...new Set(rows.map((row) => row.day))];
  plot("hours", traces, {
    x: { type: "category", categoryarray: days, nticks: 12, range: [-0.5, Math.max(days.length, 7) - 0.5] },
    y: { title: { text: "hours" }, exponentformat: "none" },
    barmode: "stack",
    showlegend: true,
    legend: { orientation: "h", y: 1.15 },
  });
}
