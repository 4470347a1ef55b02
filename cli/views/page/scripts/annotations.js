// A run's tags and note. With a server they can be changed, as by `explog tag`.

import { h } from "dom.js";
import { annotate, source } from "source.js";

export function annotations(run) {
  if (!source.isLive || !run.isOurs) {
    return (run.tags.length > 0 || run.note) &&
      h("div.annotations", run.tags.map((tag) => h("span.tag", tag)), run.note && h("span.note", run.note));
  }
  const send = async (control, changes) => {
    const refusal = await annotate(run, changes);
    control.setCustomValidity(refusal ?? "");
    return control.reportValidity();
  };
  const remove = (tag) => h("button", { ariaLabel: `Remove the tag ${tag}`, onclick: ({ target }) => send(target, { remove: [tag] }) }, "×");
  const field = (kind, properties) => h(`input.${kind}`, { oninput: ({ target }) => target.setCustomValidity(""), ...properties });
  return h("div.annotations", { key: `annotations ${run.id}` },
    run.tags.map((tag) => h("span.tag", { key: `tag ${tag}` }, tag, remove(tag))),
    field("new-tag", {
      key: "tag", placeholder: "+ tag", ariaLabel: `Add a tag to ${run.label}`,
      onchange: async ({ target }) => {
        if (target.value.trim() && await send(target, { add: [target.value.trim()] })) target.value = "";
      },
    }),
    field("own-note", {
      key: "note", placeholder: "Add a note", ariaLabel: `The note of ${run.label}`, value: run.note,
      onchange: ({ target }) => send(target, { note: target.value }),
    }));
}
