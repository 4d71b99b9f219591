// Have the service check the submit form as it is typed, and show its mistakes or its curl line.
"use strict";

{
  const PART_BYTES = 200; // At least what a multipart form adds to each of its fields.
  const byId = (id) => document.getElementById(id);
  const [form, picker, curl, noCommand] = ["submit", "files", "curl", "no-command"].map(byId);
  let latest = 0;

  // The service stops reading a form that is too large, and so could not give it back.
  function limitSize(field, values, setting) {
    const limit = Number(field.dataset.maxBytes);
    const sizeOf = (value) => new Blob([value.name ?? "", value]).size + PART_BYTES;
    const total = values.reduce((sum, value) => sum + sizeOf(value), 0);
    const words = `These are over the limit of ${limit.toLocaleString("en")} bytes (${setting}).`;
    field.setCustomValidity(total > limit ? words : "");
    return total > limit ? { [field.name]: words } : {};
  }

  function oversized() {
    const texts = byId("samples");
    return {
      ...limitSize(picker, [...new FormData(form).values()], "ONNXKILN_MAX_SAMPLES_BYTES"),
      ...limitSize(texts, [texts.value.replaceAll("\n", "\r\n")], "ONNXKILN_MAX_REQUEST_BYTES"),
    };
  }

  function showMistakes(mistakes) {
    for (const line of form.querySelectorAll("[data-beside]")) {
      const name = line.dataset.beside;
      const words = mistakes[name] ?? "";
      if (line.textContent === words) continue;
      Object.assign(line, { id: `${name}-mistake`, textContent: words, hidden: !words });
      for (const [mark, value] of [["aria-invalid", "true"], ["aria-describedby", line.id]]) {
        if (words) form.elements[name]?.setAttribute(mark, value);
        else form.elements[name]?.removeAttribute(mark);
      }
      if (words) line.closest("details")?.setAttribute("open", "");
    }
  }

  function showCommand(command, otherwise) {
    byId("command").textContent = command;
    curl.hidden = !command;
    noCommand.hidden = Boolean(command);
    noCommand.textContent = otherwise;
    markOutdated(false);
  }

  function markOutdated(outdated) {
    curl.inert = curl.querySelector("button").disabled = outdated;
  }

  async function ask() {
    const body = new URLSearchParams(new FormData(form));
    body.set("files", [...picker.files].map((file) => file.name).join("/"));
    const response = await fetch("/ui/command", { method: "POST", body, signal: AbortSignal.timeout(10000) });
    if (response.status === 413) return {}; // Asking again would not help.
    if (!response.ok) throw new Error(response.statusText);
    return response.json();
  }

  const checkSoon = afterPause(async () => {
    const turn = latest;
    const tooLarge = oversized();
    const answer = tooLarge.samples ? {} : await ask().catch(() => null);
    if (turn !== latest) return;
    if (!answer) {
      showCommand("", noCommand.dataset.unchecked);
      return setTimeout(checkSoon, 2000);
    }
    const mistakes = { ...answer.mistakes, ...tooLarge };
    showMistakes(mistakes);
    if (Object.keys(mistakes).length) showCommand("", noCommand.dataset.wrong);
    else showCommand(answer.command ?? "", noCommand.dataset.unchecked);
    const [list, names] = [byId("workload-names"), answer.workloads ?? []];
    // Replacing them closes the open list.
    if (String(names) !== String([...list.options].map((option) => option.value))) {
      list.replaceChildren(...names.map((name) => new Option("", name)));
    }
  }, 300);

  function check() {
    latest++;
    markOutdated(true);
    oversized();
    checkSoon();
  }

  form.addEventListener("input", check);
  form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
  if ("returned" in form.dataset) {
    const first = form.querySelector("[data-beside]:not([hidden])");
    first?.scrollIntoView({ block: "center" });
    form.elements[first?.dataset.beside]?.focus();
  } else if (!byId("restored").hidden) {
    check();
  }
}
