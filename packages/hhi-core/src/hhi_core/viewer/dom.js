// DOM helpers, keyboard shortcuts and file downloads that all pages share.

const getElement = (elementId) => document.getElementById(elementId);
const readEmbeddedJson = (elementId) => JSON.parse(getElement(elementId).textContent);

/** Return a new element with `properties` and `children`. A string child becomes a text node, never markup. */
function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Set the text of `elementId`. Unchanged text is not rewritten, which preserves the user's selection. */
function setText(elementId, text) {
  if (getElement(elementId).textContent !== text) getElement(elementId).textContent = text;
}

/** Set the CSS variable `--color` of `element` to the 8-bit `srgbBytes`, and return `element`. */
function setColorVariable(element, srgbBytes) {
  element.style.setProperty("--color", `rgb(${srgbBytes})`);
  return element;
}

/** Return the name of the key of `event`, such as "a", "+", "Space" or "Shift+ArrowLeft". */
function getKeyName({ key, shiftKey }) {
  if (key === " ") return "Space";
  if (/^[a-z]$/i.test(key)) return (shiftKey ? "Shift+" : "") + key.toLowerCase();
  return (shiftKey && key.length > 1 ? "Shift+" : "") + key;
}

/** Return whether the focused `element` handles the key `keyName` itself. */
function isKeyHandledNatively(element, keyName) {
  if (element.matches("select, textarea, input:not([type=range], [type=checkbox])")) return true;
  return keyName === "Space" && element.matches("button, summary, [type=checkbox]");
}

/** Call `keyHandlers[keyName]` when that key is pressed, and show the help rows of those keys. */
function bindKeys(keyHandlers) {
  for (const row of document.querySelectorAll("#help [data-key]")) row.hidden &&= !(row.dataset.key in keyHandlers);
  document.addEventListener("keydown", (event) => {
    // Browser autofill dispatches a keydown event that has no key.
    if (!event.key || event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey) return;
    const keyName = getKeyName(event);
    if (!(keyName in keyHandlers) || isKeyHandledNatively(event.target, keyName)) return;
    event.preventDefault();
    keyHandlers[keyName]();
  });
}

/** Start the browser's download of `blob` as `fileName`. */
function downloadBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
