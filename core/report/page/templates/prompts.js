"use strict";
/** Shows one of DATA.views. Absent where the run has no rollouts. */
let showPrompts;
if (DATA.views.length) {
  const FIRST_SHOWN = 8;
  const [choice, search, about, list, more] = ["view", "search", "about", "list", "more"].map((part) =>
    document.getElementById(`prompt-${part}`),
  );

  const texts = (prompt) => [
    ...[prompt.id, prompt.prompt, prompt.ground_truth],
    ...prompt.sides.flatMap((side) => side.rollouts.map((rollout) => rollout.text)),
  ];

  /** The text as nodes, with each match of the search marked. */
  const marked = (text, pattern) =>
    pattern ? text.split(pattern).map((piece, i) => (i % 2 ? element("mark", "", piece) : piece)) : [text];

  /** How much all of a view's prompts begin with, as they do with a system message, if that hides the rest. */
  function preamble({ prompts }) {
    const all = prompts.map((prompt) => prompt.prompt ?? "").sort();
    let length = 0;
    while (length < all[0].length && all[0][length] === all.at(-1)[length]) length++;
    const atWord = all[0].slice(0, length).search(/\S*$/);
    const atLine = all[0].lastIndexOf("\n", length) + 1;
    return length < 40 || length === all[0].length ? 0 : atWord - atLine < 40 ? atLine : atWord;
  }

  function rollout(view, [{ text, scores }, ...copies], pattern) {
    const own = view.metric.slice("reward/".length);
    // With one reward the total only repeats it.
    const alone = Object.keys(scores).length === 3 && Object.values(scores).filter((v) => v === scores.total).length > 1;
    const names = Object.keys(scores).filter((name) => name !== own && !(alone && name !== "advantage"));
    const chips = [own, ...names].map((name) =>
      element(name === own ? "b" : "span", "", `${name} ${number(scores[name], name === "advantage")}`),
    );
    if (copies.length) chips.push(element("b", "", `× ${copies.length + 1}`));
    const written = text ? element("pre", "", ...marked(text, pattern)) : element("pre", "empty", "(empty)");
    return element("div", "rollout", element("p", "scores", ...chips), written);
  }

  function side(view, { name, mean, size, rollouts }, pattern) {
    const shown = rollouts.length < size ? `${rollouts.length} of ${size} rollouts, from best to worst` : "best first";
    const heading = element("h4", "", name, element("small", "", ` mean ${number(mean)} · ${shown}`));
    const alike = [...Map.groupBy(rollouts, (one) => JSON.stringify(one)).values()];
    return element("div", "", heading, ...alike.map((copies) => rollout(view, copies, pattern)));
  }

  function row(view, prompt, pattern, open) {
    const means = prompt.sides.map((one) => number(one.mean)).join(" → ");
    const way = Math.abs(prompt.change) > 1e-9 ? (prompt.change * view.sign > 0 ? "good" : "bad") : "flat";
    const change = view.paired ? number(prompt.change, true) + (prompt.clear ? " ✱" : "") : prompt.sides[0].name;
    const start = (view.preamble ??= preamble(view));
    const words = (start ? "… " : "") + (prompt.prompt ?? "").slice(start, start + 200);
    const summary = element(
      "summary", "prompt-row",
      element("code", "", prompt.id),
      element("span", "words", words),
      element("span", "", means),
      element("span", way, change),
    );
    const details = element("details", "prompt", summary);
    const fill = () => {
      if (details.childElementCount > 1) return;
      for (const [label, text] of [["Prompt", prompt.prompt], ["Ground truth", prompt.ground_truth]]) {
        if (text !== null) details.append(element("h4", "", label), element("pre", "", ...marked(text, pattern)));
      }
      details.append(element("div", "sides", ...prompt.sides.map((one) => side(view, one, pattern))));
    };
    details.addEventListener("toggle", fill);
    details.open = open;
    return details;
  }

  function render(most = FIRST_SHOWN) {
    const view = DATA.views[choice.selectedIndex];
    const query = search.value.trim();
    const pattern = query && new RegExp(`(${query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
    const found = view.prompts.filter((prompt) => !pattern || texts(prompt).some((text) => pattern.test(text ?? "")));
    list.replaceChildren(...found.slice(0, most).map((prompt) => row(view, prompt, pattern, found.length === 1)));
    const left = view.total - view.prompts.length;
    about.textContent = [
      view.about + (view.prompts.some((prompt) => prompt.clear) ? " Those are marked ✱." : ""),
      left ? `This page holds the ${view.prompts.length} ${view.order}.` : `Those ${view.order} come first.`,
      left ? `The other ${left.toLocaleString("en-US")} are only in rollouts.parquet, and aren't searched.` : "",
      pattern ? `Matching the search: ${found.length}.` : "",
    ].join(" ");
    more.hidden = found.length <= most;
    more.textContent = `Show all ${found.length}`;
  }

  choice.addEventListener("change", () => render());
  search.addEventListener("input", () => render());
  more.addEventListener("click", () => render(Infinity));
  showPrompts = (index) => {
    choice.selectedIndex = Math.min(index, DATA.views.length - 1);
    search.value = "";
    render();
    list.firstChild?.setAttribute("open", "");
  };
  render();
}
