// Draws the report from the JSON that html.cpp puts in the page. Users' and models' text only ever
// becomes text nodes.
"use strict";

const { runs, live } = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
const colour = (index) => `--colour: var(--c${index % 8})`;

for (const run of runs) {
  run.series = new Map(Object.entries(run.series));
  run.scores = new Map(Object.entries(run.results.scores));
  run.rewarded = run.series.has("reward");
  run.label = runs.some((other) => other !== run && other.name === run.name) ? run.path : run.name;
}

// Elements

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child));
  return element;
}
const html = (tag, classes, ...children) =>
  fill(document.createElement(tag), classes ? { class: classes } : {}, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const key = (index, text) => fill(html("span", "key"), { style: colour(index) }, [text]);
const badge = (word) => word && html("span", `badge ${String(word).replace(/\W/g, "-")}`, word);
const section = (title, ...parts) => html("section", "", html("h2", "", title), parts);

function table(heads, rows) {
  const row = (tag, cells) =>
    html(
      "tr",
      "",
      cells.map((cell) => html(tag, "", cell)),
    );
  const body = [row("th", heads), rows.map((cells) => row("td", cells))];
  return html("div", "card scroll", html("table", "", body));
}

// Numbers

const count = (number) => Math.round(number).toLocaleString("en-US");
const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;

function figure(number) {
  if (typeof number !== "number") return "–";
  const size = Math.abs(number);
  if (size !== 0 && (size < 1e-3 || size >= 1e7))
    return number.toExponential(2).replace(/\.?0+e/, "e");
  return size >= 1000 ? count(number) : String(Number(number.toPrecision(4)));
}

const unitOf = (bytes) => (bytes >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"]);
function bytes(number, [unit, name] = unitOf(number)) {
  return `${Number((number / unit).toPrecision(3))} ${name}`;
}

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)}s`;
  const parts = (large, small, a, b) =>
    `${Math.floor(large)}${a}${String(Math.floor(small % 60)).padStart(2, "0")}${b}`;
  return seconds < 3600
    ? parts(seconds / 60, seconds, "m", "s")
    : parts(seconds / 3600, seconds / 60, "h", "m");
}

// Round values, about `wanted` of them, that reach from `low` to `high` or beyond.
function ticks(low, high, wanted, leastGap = 0) {
  if (!(high - low > 1e-9 * Math.abs(high))) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low === 0 ? 0 : low - room, high + room];
  }
  const rough = Math.max((high - low) / wanted, leastGap);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  const length = Math.ceil(high / gap - 1e-9) - first + 1;
  return Array.from({ length }, (_, i) => (first + i) * gap);
}

// Powers of ten that reach from `low` to `high`, with 2 and 5 between them if they are few.
function logTicks(low, high, wanted) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = ticks(first, Math.max(last, first + 1), wanted, 1).map((power) => 10 ** power);
  if (last - first > 2) return powers;
  const all = powers.flatMap((power) => [power, 2 * power, 5 * power]);
  const from = Math.max(0, all.findLastIndex((level) => level <= low));
  return all.slice(from, 1 + all.findIndex((level, i) => i > from && level >= high));
}

// Charts

// The address keeps them, so that they outlast a reload.
const logAxes = new Set(location.hash.slice(1).split(",").filter(Boolean));

function axisSwitches() {
  const switchFor = (name, words) => {
    const box = fill(html("input"), { type: "checkbox" }, []);
    box.checked = logAxes.has(name);
    box.onchange = () => {
      logAxes[box.checked ? "add" : "delete"](name);
      location.replace(`#${[...logAxes].join(",") || "linear"}`);
      redraw();
    };
    return html("label", "", box, words);
  };
  return html(
    "div",
    "row soft axes",
    switchFor("log-values", "logarithmic values"),
    switchFor("log-steps", "logarithmic steps"),
  );
}

// Each gives its ticks, and where a number lies between its two ends, from 0 to 1.
function valueAxis(chart) {
  const values = chart.curves.flatMap((curve) => curve.points.flatMap((point) => point.slice(1)));
  values.push(...chart.marks.map((mark) => mark.value));
  const [unit, wanted] = [chart.unit ?? 1, chart.main ? 6 : 4];
  const positive = values.filter((value) => value > 0);
  const log = logAxes.has("log-values") && positive.length > 0 && Math.min(...values) >= 0;
  const shown = log ? positive : [...values, ...(chart.fromZero ? [0] : [])];
  const levels = (log ? logTicks : ticks)(
    Math.min(...shown) / unit,
    Math.max(...shown) / unit,
    wanted,
  ).map((level) => level * unit);
  const warp = log ? (value) => Math.log(Math.max(value, levels[0])) : (value) => value;
  const [low, high] = [warp(levels[0]), warp(levels.at(-1))];
  return { levels, share: (value) => (warp(value) - low) / (high - low) };
}

function stepAxis(wanted) {
  const last = Math.max(1, ...runs.map((run) => run.step));
  const log = logAxes.has("log-steps");
  const warp = log ? Math.log1p : (step) => step;
  const levels = log ? [0, ...logTicks(1, last, wanted)] : ticks(0, last, wanted, 1);
  return { levels: levels.filter((step) => step <= last), share: (step) => warp(step) / warp(last) };
}

function smoothed(points) {
  const reach = Math.ceil(points.length / 60);
  return points.map(([step], i) => {
    const near = points.slice(Math.max(0, i - reach), i + reach + 1);
    return [step, near.reduce((sum, point) => sum + point[1], 0) / near.length];
  });
}

function drawCurve({ points, index, noisy }, x, y) {
  const path = (list, column = 1) =>
    list.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`).join(" ");
  const line = (list, classes) => svg("polyline", { class: classes, points: path(list) });
  const group = (...parts) => svg("g", { style: colour(index) }, parts);
  if (points[0].length > 2) {
    const outline = `${path(points, 2)} ${path([...points].reverse(), 3)}`;
    return group(svg("polygon", { class: "band", points: outline }), line(points, "curve"));
  }
  if (noisy && points.length > 60)
    return group(line(points, "curve raw"), line(smoothed(points), "curve"));
  const dots = points.length > 20 ? [] : points;
  return group(
    line(points, "curve"),
    dots.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3 })),
  );
}

function followPointer(plot, picture, chart, x) {
  const rule = svg("line", { class: "mark", y1: 0, y2: "90%", visibility: "hidden" });
  const tip = fill(html("div", "tip"), { hidden: "" }, []);
  picture.append(rule);
  plot.append(tip);
  plot.onpointermove = (event) => {
    const left = event.clientX - plot.getBoundingClientRect().left;
    const away = (point) => Math.abs(x(point[0]) - left);
    const nearest = (points) => points.reduce((a, b) => (away(b) < away(a) ? b : a));
    const found = chart.curves.map((curve) => nearest(curve.points));
    const at = x(nearest(found)[0]);
    fill(rule, { x1: at, x2: at, visibility: "visible" }, []);
    const lines = chart.curves.map(({ index, label }, i) => {
      const [step, value, least] = found[i];
      const place = `${least === undefined ? "at" : "near"} step ${count(step)}`;
      const name = chart.curves.length > 1 ? `${label}: ` : "";
      return html("div", "", key(index, name), html("b", "", chart.format(value)), ` ${place}`);
    });
    tip.replaceChildren(...lines);
    tip.style.cssText = left > plot.clientWidth / 2 ? "left: 56px" : "right: 0";
    tip.hidden = false;
  };
  plot.onpointerleave = () => {
    tip.hidden = true;
    rule.setAttribute("visibility", "hidden");
  };
}

function drawChart(plot, chart) {
  const [width, height] = [plot.clientWidth, chart.main ? 280 : 180];
  const [left, right, top, bottom] = [56, width - 14, 16, height - 22];
  const [steps, values] = [stepAxis((right - left) / 70), valueAxis(chart)];
  const x = (step) => left + (right - left) * steps.share(step);
  const y = (value) => bottom - (bottom - top) * values.share(value);
  const across = (value, classes) =>
    svg("line", { class: classes, x1: left, x2: right, y1: y(value), y2: y(value) });
  const text = (words, atX, atY, anchor) =>
    svg("text", { x: atX, y: atY, "text-anchor": anchor }, words);

  const picture = svg(
    "svg",
    { height, role: "img", "aria-label": `${chart.title}, by step` },
    values.levels.map((level) => [
      across(level, "grid"),
      text(chart.format(level), left - 7, y(level) + 4, "end"),
    ]),
    steps.levels.map((step) => text(count(step), x(step), height - 5, "middle")),
    chart.best && [
      svg("line", { class: "mark best", x1: x(chart.best), x2: x(chart.best), y1: top, y2: bottom }),
      text("best", x(chart.best), top - 4, "middle"),
    ],
    chart.marks.map(({ value, label }) => [
      across(value, "mark"),
      text(label, right, y(value) - 4, "end"),
    ]),
    chart.curves.map((curve) => drawCurve(curve, x, y)),
    chart.skipped.map((step) =>
      svg("line", { class: "skip", x1: x(step), x2: x(step), y1: bottom - 9, y2: bottom }),
    ),
  );
  plot.replaceChildren(picture);
  followPointer(plot, picture, chart, x);
}

const scoreTitle = (field) => field.replace(/^val_/, "Validation ");

const noisy = true;
const fromZero = true;
const main = true;

// A chart has a curve for each of its fields in each run. To keep a colour to a run, several runs
// get a chart for each field.
function chartKinds() {
  const paired = (title, field) => {
    const validation = { field: `val_${field}`, label: "validation" };
    const training = { field, label: "training", noisy };
    if (!several) return [{ title, main, fields: [training, validation] }];
    return [
      { title, main, fields: [training] },
      { title: `Validation ${title.toLowerCase()}`, main, fields: [validation] },
    ];
  };
  const single = (title, field, options) => ({
    title,
    fields: [{ field, ...options }],
    ...options,
  });
  const peak = (run) => run.series.get("peak_memory_bytes")?.most[1] ?? 0;
  const unit = unitOf(
    Math.max(...runs.map((run) => Math.max(peak(run), run.summary.planned_bytes ?? 0))),
  );
  const kinds = [
    ...paired("Reward", "reward"),
    ...(runs.every((run) => run.rewarded)
      ? [single("Policy loss", "loss", { noisy })]
      : paired("Loss", "loss")),
    ...paired("Reward accuracy", "reward_accuracy"),
    ...paired("Reward margin", "reward_margin"),
    single("Reward of the better replies", "reward_chosen", { noisy }),
    single("Reward of the worse replies", "reward_rejected", { noisy }),
    single("Learning rate", "lr", { fromZero }),
    single("Gradient norm, before clipping", "grad_norm", { fromZero }),
    single("Tokens a second", "tokens_per_s", { noisy, fromZero }),
    single("Peak memory so far", "peak_memory_bytes", {
      fromZero,
      unit: unit[0],
      format: (value) => bytes(value, unit),
      planned: true,
    }),
    single("Tokens in a step", "tokens", { noisy, fromZero }),
    single("Targets in a step", "target_tokens", { noisy, fromZero }),
    single("KL from the reference", "kl", { noisy, fromZero }),
    single("Tokens in a completion", "completion_length", { noisy, fromZero }),
    single("Completions cut off", "truncated_share", { noisy, fromZero, format: percent }),
    single("Replies in an episode", "turns", { noisy, fromZero }),
    single("Tool calls in an episode", "tool_calls", { noisy, fromZero }),
    single("Tool calls that failed", "tool_error_share", { noisy, fromZero, format: percent }),
    single("Groups with equal rewards", "flat_group_share", { noisy, fromZero, format: percent }),
    single("Tokens clipped", "clipped_share", { noisy, fromZero, format: percent }),
    single("Log-probability gap to the rollout", "logprob_gap", { noisy, fromZero }),
  ];
  const known = new Set(kinds.flatMap((kind) => kind.fields.map(({ field }) => field)));
  const rewards = new Set(
    runs.flatMap((run) => [...run.series.keys()].filter((name) => !known.has(name))),
  );
  const kindOf = (name) =>
    runs.some((run) => run.scores.has(name))
      ? single(scoreTitle(name), name, { main })
      : single(name, name, { noisy });
  return [...[...rewards].map(kindOf), ...kinds];
}

function chartOf(kind) {
  const curves = runs.flatMap((run, number) =>
    kind.fields.flatMap(({ field, label, noisy }, i) => {
      const points = run.series.get(field)?.points;
      return points
        ? { points, noisy, index: several ? number : i, label: several ? run.label : label }
        : [];
    }),
  );
  const plans = new Set(
    kind.planned ? runs.map((run) => run.summary.planned_bytes).filter(Boolean) : [],
  );
  const marks = [...plans].map((value) => ({
    value,
    label: plans.size > 1 ? "" : `planned: ${bytes(value)}`,
  }));
  const skipped = kind.main ? runs.flatMap((run) => run.skipped) : [];
  const best = kind.main && !several && runs[0].results.best_step;
  return { format: figure, ...kind, curves, marks, skipped, best };
}

const redraws = [];
const redraw = () => redraws.forEach((draw) => draw());

function chartGrid(charts, classes) {
  const figures = charts.map((chart, i) => {
    const plot = html("div", "plot");
    redraws.push(() => drawChart(plot, chart));
    const legend = chart.main && [
      chart.curves.length > 1 || several
        ? chart.curves.map(({ index, label }) => key(index, label))
        : [],
      chart.skipped.length > 0 && html("span", "failed", "| skipped step"),
    ];
    const caption = html(
      "figcaption",
      "",
      html("h3", "", chart.title),
      html("div", legend && "row", legend),
    );
    return html("figure", `card ${classes(i)}`, caption, plot);
  });
  return html("div", "charts", figures);
}

function charts() {
  const all = chartKinds()
    .map(chartOf)
    .filter((chart) => chart.curves.length > 0);
  if (all.length === 0) return html("p", "soft", "No step has finished yet.");
  const large = all.filter((chart) => chart.main);
  const alone = (i) => i === large.length - 1 && i % 2 === 0;
  return [
    axisSwitches(),
    chartGrid(large, (i) => (alone(i) ? "whole" : "wide")),
    chartGrid(
      all.filter((chart) => !chart.main),
      () => "",
    ),
  ];
}

// Headline figures, as [title, value, remark].

function headlines(run) {
  const { summary, series } = run;
  const field = run.rewarded ? "reward" : "loss";
  const [own, memory] = [field, "peak_memory_bytes"].map((name) => series.get(name));
  const { best_by: deciding, best_step: bestStep } = run.results;
  const validation = ([name, score]) =>
    several
      ? [`Best ${name}`, score.best === null ? "–" : `${figure(score.best)} (step ${count(score.best_step)})`]
      : [
          scoreTitle(name),
          figure(score.last ?? score.initial),
          [
            score.initial !== null && `before: ${figure(score.initial)}`,
            score.best !== null && `best: ${figure(score.best)} at step ${count(score.best_step)}`,
          ]
            .filter(Boolean)
            .join("; "),
        ];
  return [
    [
      "Step",
      count(run.step) + (summary.total_steps ? ` / ${count(summary.total_steps)}` : ""),
      `${duration(run.seconds)} in steps`,
    ],
    own && [
      run.rewarded ? "Reward" : "Loss",
      figure(own.last[1]),
      `from ${figure(own.first[1])} at first`,
    ],
    ...[...run.scores].map(validation),
    bestStep && ["Best step", count(bestStep), `by ${deciding}`],
    run.seconds > 0 && [
      "Tokens a second",
      count(run.tokens / run.seconds),
      `${count(run.tokens)} in all`,
    ],
    memory && [
      "Peak memory",
      bytes(memory.most[1]),
      summary.planned_bytes
        ? `plan: ${bytes(summary.planned_bytes)} of ${bytes(summary.budget_bytes)}`
        : "",
    ],
    [
      "Skipped steps",
      count(run.skips),
      run.skips > 0 ? `the first is step ${count(run.skipped[0])}` : "all were applied",
    ],
  ].filter(Boolean);
}

function oneRun(run) {
  const { summary } = run;
  const done = fill(
    html("div"),
    { style: `width: ${(100 * run.step) / summary.total_steps}%` },
    [],
  );
  const updated = new Date(1000 * run.updated).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "medium",
  });
  const data =
    summary.examples && `${count(summary.examples)} ${run.rewarded ? "prompts" : "examples"}`;
  const tile = ([title, value, remark]) =>
    html(
      "div",
      "card tile",
      html("div", "soft", title),
      html("b", "", value),
      html("div", "soft", remark),
    );
  return [
    html(
      "header",
      "",
      html(
        "div",
        "row",
        html("h1", "", run.label),
        badge(summary.state),
        html("span", "soft", `as of ${updated}`),
      ),
      html(
        "p",
        "",
        [summary.method?.toUpperCase(), summary.base_model, data, summary.device]
          .filter(Boolean)
          .join(" · "),
      ),
      html("p", "soft", summary.tuning && `Trains ${summary.tuning}`),
      run.step < summary.total_steps &&
        (summary.state === "finished"
          ? html("p", "soft", "It stopped early, as validations brought no new best.")
          : html("div", "bar", done)),
    ),
    html("div", "tiles", headlines(run).map(tile)),
  ];
}

function severalRuns() {
  const figures = runs.map(
    (run) => new Map(headlines(run).map(([title, value]) => [title, value])),
  );
  const fullest = [...figures].sort((a, b) => b.size - a.size);
  const titles = [...new Set(fullest.flatMap((row) => [...row.keys()]))];
  const rows = runs.map((run, i) => [
    key(i, run.label),
    badge(run.summary.state),
    ...titles.map((title) => figures[i].get(title) ?? "–"),
  ]);
  return [
    html("header", "", html("div", "row", html("h1", "", `${runs.length} runs`))),
    table(["Run", "", ...titles], rows),
  ];
}

// Completions, checks and recipes

function thumbnails({ pictures = [] }) {
  return pictures.map((src) => Object.assign(html("img", "thumbnail"), { src, alt: "picture" }));
}

function showGroup(group) {
  const sample = ({ text, turns, reward, rewards, finished }) => {
    const parts = Object.entries(rewards ?? {}).map(([name, value]) =>
      html("p", "soft", `${name}: ${figure(value)}`),
    );
    const score = html(
      "div",
      "",
      html("b", "", figure(reward)),
      parts,
      finished === false && html("p", "stopped", "cut off"),
    );
    const episode = turns?.flatMap((turn) => [
      html("p", "soft", turn.label),
      html("pre", "", turn.text),
    ]);
    return html("div", "sample", score, turns ? html("div", "", episode) : html("pre", "", text));
  };
  return [
    html("p", "soft", `Prompt, from ${group.source}`),
    thumbnails(group),
    html("pre", "prompt", group.prompt),
    group.completions.map(sample),
  ].flat();
}

function completions() {
  const cards = runs.map((run, index) => {
    if (run.samples.length === 0) return null;
    const shown = html("div");
    const buttons = run.samples.map((group) => {
      const button = html("button", "", `step ${count(group.step)}`);
      button.onclick = () => {
        for (const other of buttons) other.setAttribute("aria-pressed", other === button);
        shown.replaceChildren(...showGroup(group));
      };
      return button;
    });
    buttons.at(-1).onclick();
    return html(
      "div",
      "card stacked",
      html("nav", "row", several && key(index, run.label), buttons),
      shown,
    );
  });
  return cards.some(Boolean) && section("Sample completions", cards);
}

// "before training", "step 40 (best)"
function momentOf(run, step) {
  if (step === 0) return "before training";
  return `step ${count(step)}${step === run.results.best_step ? " (best)" : ""}`;
}

function showReply(reply) {
  if (!reply) return "–";
  return [
    html("pre", "", reply.text),
    Object.entries(reply.scores).map(([name, value]) =>
      html("p", "soft", `${name}: ${figure(value)}`),
    ),
    !reply.finished && html("p", "stopped", "cut off"),
  ];
}

function replies() {
  const cards = runs.flatMap((run, index) => {
    if (!run.replies) return [];
    const heads = ["Prompt", "Expected", ...run.replies.steps.map((step) => momentOf(run, step))];
    const rows = run.replies.rows.map((row) => [
      [
        html("p", "soft", row.source),
        ...thumbnails(row),
        html("pre", "", row.prompt),
      ],
      html("pre", "", row.expected),
      ...row.replies.map(showReply),
    ]);
    return html("div", "replies", several && key(index, run.label), table(heads, rows));
  });
  return cards.length > 0 && section("Sample replies", cards);
}

function showConfusion({ labels, counts }) {
  const rows = counts.map((row, i) => {
    const all = row.reduce((a, b) => a + b);
    const cell = (number, j) =>
      html("span", number === 0 ? "soft" : i === j ? "right" : "wrong", count(number));
    return [labels[i], ...row.map(cell), percent(row[i] / all)];
  });
  return table(["expected \\ replied", ...labels, html("i", "", "no label"), "recall"], rows);
}

function confusion() {
  const cards = runs.flatMap((run, index) =>
    (run.replies?.confusion ?? []).flatMap((counts, i) => {
      if (!counts) return [];
      const moment = momentOf(run, run.replies.steps[i]);
      const title = several ? key(index, `${run.label}, ${moment}`) : moment;
      return html("div", "", html("h3", "", title), showConfusion(counts));
    }),
  );
  return cards.length > 0 && section("Confusion", html("div", "confusion", cards));
}

function checks() {
  const rows = runs.flatMap((run, index) =>
    Object.entries(run.checks).map(([name, check]) => {
      const moved =
        "untrained_kl" in check &&
        `Untrained, the KL is ${figure(check.untrained_kl)}; training moved the model by ${figure(check.training_kl)}.`;
      const notes = [moved, check.note].map((note) => note && html("p", "soft", note));
      return [
        ...(several ? [key(index, run.label)] : []),
        name,
        badge(check.result),
        figure(check.value),
        figure(check.threshold),
        notes,
      ];
    }),
  );
  const heads = [
    ...(several ? ["Run"] : []),
    "Check",
    "Result",
    "Largest difference",
    "Threshold",
    "",
  ];
  return rows.length > 0 && section("Checks", table(heads, rows));
}

// A resolved recipe has one key a line, at most one level deep.
function settingsOf(recipe) {
  const settings = new Map();
  let prefix = "";
  for (const [, indent, name, value] of recipe.matchAll(/^( *)(\w+): ?([^\n]*)/gm)) {
    if (value === "") prefix = `${name}.`;
    else settings.set((indent ? prefix : "") + name, value);
  }
  return settings;
}

function differences() {
  const all = runs.map((run) => settingsOf(run.recipe));
  const rows = [...new Set(all.flatMap((settings) => [...settings.keys()]))]
    .filter(
      (name) =>
        name !== "output_dir" && all.some((settings) => settings.get(name) !== all[0].get(name)),
    )
    .map((name) => [name, ...all.map((settings) => html("pre", "", settings.get(name) ?? "–"))]);
  const heads = ["Key", ...runs.map((run, i) => key(i, run.label))];
  return section(
    "Where the recipes differ",
    rows.length > 0 ? table(heads, rows) : html("p", "soft", "Nowhere."),
  );
}

function recipes() {
  const cards = runs.map((run, index) => {
    const parts = run.recipe.split(/(?<=\n)(?=\w+:\n)/).map((part) => html("pre", "", part));
    const card = html(
      "details",
      "card stacked",
      html("summary", "", several ? key(index, run.label) : "recipe.yaml"),
      html("div", "recipe", parts),
    );
    card.open = !several;
    return card;
  });
  return section(several ? "Recipes" : "Recipe", cards);
}

// A page that someone is using, or that no run has rewritten for an hour, stays as it is.
function keepReloading() {
  let touched = 0;
  for (const name of ["pointermove", "keydown", "wheel"])
    addEventListener(name, () => (touched = Date.now()));
  setInterval(() => {
    if (Date.now() - touched > 30000 && getSelection().isCollapsed) location.reload();
  }, 10000);
}

document.title = `${runs.map((run) => run.label).join(", ")} · ftune`;
fill(document.querySelector("main"), {}, [
  several ? severalRuns() : oneRun(runs[0]),
  charts(),
  several && differences(),
  confusion(),
  replies(),
  completions(),
  checks(),
  recipes(),
]);
redraw();
addEventListener("resize", redraw);
if (live && Date.now() / 1000 - runs[0].updated < 3600) keepReloading();
