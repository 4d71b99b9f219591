// Light or dark. This runs before the first paint, so the page never flashes the other one.
"use strict";

{
  const root = document.documentElement;
  const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  try {
    root.dataset.theme = localStorage.getItem("onnxkiln-theme") ?? "";
  } catch {
    // Storage is blocked: follow the system.
  }

  document.addEventListener("click", (event) => {
    if (!event.target.closest("[data-theme-switch]")) return;
    const theme = (root.dataset.theme || system()) === "dark" ? "light" : "dark";
    // Choosing the system's own goes back to following it.
    root.dataset.theme = theme === system() ? "" : theme;
    localStorage.setItem("onnxkiln-theme", root.dataset.theme);
  });
}
