// Send a chosen ONNX model to POST /models at once, and put its id into the form.
//
// Apart from the form, so that gigabytes show their progress and are sent only once.
"use strict";

{
  const PART_BYTES = 200; // At least what a multipart form adds to each of its files.
  const [picker, progress, state, model] = ["model-files", "model-progress", "model-state", "model_id"]
    .map((id) => document.getElementById(id));
  const hint = state.textContent;
  let sending;

  function show(words, { busy = false, wrong = false } = {}) {
    state.textContent = words;
    state.classList.toggle("mistake", wrong);
    progress.hidden = !busy;
    picker.setCustomValidity(busy ? "Wait until the model is uploaded." : "");
  }

  function setModel(id) {
    model.value = id;
    model.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function refuse(words) {
    picker.value = ""; // So that choosing the same files again tries again.
    show(words, { wrong: true });
  }

  function overLimit(files) {
    const bytes = files.reduce((sum, file) => sum + new Blob([file.name, file]).size + PART_BYTES, 0);
    const [maxBytes, maxFiles] = [picker.dataset.maxBytes, picker.dataset.maxFiles].map(Number);
    if (bytes > maxBytes) return `${maxBytes.toLocaleString("en")} bytes (ONNXKILN_MAX_UPLOAD_BYTES)`;
    return files.length > maxFiles && `${maxFiles} files (ONNXKILN_MAX_UPLOAD_FILES)`;
  }

  picker.addEventListener("change", () => {
    sending?.abort();
    const files = [...picker.files];
    if (!files.length) return show(hint);
    setModel(""); // After a refusal, the form must not start the earlier model.
    const limit = overLimit(files);
    if (limit) return refuse(`These are over the limit of ${limit}.`);
    const body = new FormData();
    for (const file of files) body.append("files", file);
    const request = (sending = new XMLHttpRequest()); // `fetch` tells of no progress.
    request.open("POST", "/models");
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / (total || 1));
    request.onerror = () => refuse("The upload broke off. Choose the files again.");
    request.onload = () => {
      const answer = request.response;
      if (request.status === 401) return refuse("You are signed out. Sign in, and choose the files again.");
      if (!answer?.id) return refuse(answer?.detail ?? `The upload got HTTP ${request.status}.`);
      show(`Uploaded ${answer.count} ${answer.count === 1 ? "file" : "files"}.`);
      setModel(answer.id);
    };
    progress.value = 0;
    show("Uploading.", { busy: true });
    request.send(body);
  });
  document.getElementById("model-upload").hidden = false;
}
