// What the model wrote: the responses kept just before a step, beside those kept from it on. They are only set as text.
"use strict";

const responseView = (() => {
  let packed = null;

  function card({ title, prompt, response, chosen }) {
    const element = make("div", "", chosen ? "kept chosen" : "kept");
    const details = make("details", "", "prompt");
    const summary = details.appendChild(make("summary"));
    summary.append(make("b", "Prompt "), make("span", (prompt.length > 80 ? "…" : "") + prompt.slice(-80)));
    details.append(make("div", prompt, "text"));
    element.append(make("p", title, "muted"), details, make("div", response, "text"));
    return element;
  }

  function side(box, heading, step, responses, none) {
    box.replaceChildren(make("h3", step === undefined ? heading : `${heading}: step ${step}`));
    box.append(...(step === undefined ? [make("p", none, "muted")] : responses.map(card)));
  }

  // Without a step, it shows the pair that `gradloc explain` quotes, or else the first responses beside the latest.
  async function draw(run, at) {
    const { steps, opening } = run.responses;
    const kept = await (packed ??= unpack("responses").json());
    const [before, after] = at === undefined ? opening : [steps.findLast((each) => each < at), steps.find((each) => each >= at)];
    const words = at === undefined ? ["Earlier", "Later", "earlier", "later"] : [`Before step ${at}`, `From step ${at} on`, `before step ${at}`, `from step ${at} on`];
    side(byId("before"), words[0], before ?? undefined, kept[before], `No responses were kept ${words[2]}.`);
    side(byId("after"), words[1], after ?? undefined, kept[after], `No responses were kept ${words[3]}.`);
    byId("at").value = at ?? "";
  }

  // A click anywhere on the curves names a step. The second click of a double one resets the zoom, and takes it back.
  function listen(go) {
    const timeline = byId("timeline");
    let waiting = null;
    byId("at").addEventListener("change", ({ target }) => go({ at: target.value }));
    timeline?.on("plotly_doubleclick", () => setTimeout(() => clearTimeout(waiting)));
    timeline?.addEventListener("click", ({ clientX, target }) => {
      clearTimeout(waiting);
      if (!target.matches(".nsewdrag") || timeline._hoverdata?.[0]?.data.spikes) return;
      const { xaxis } = timeline._fullLayout;
      const step = Math.round(xaxis.p2c(clientX - timeline.getBoundingClientRect().left - xaxis._offset));
      waiting = setTimeout(async () => {
        await go({ at: step });
        byId("responses").scrollIntoView({ block: "nearest" });
      }, 350);
    });
  }

  return { draw, listen };
})();
