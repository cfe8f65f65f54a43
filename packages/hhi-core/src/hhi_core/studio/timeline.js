// The prompts of the draft, as a list of inputs and as segments on the timeline. A prompt is `{text, seconds}`.

const MIN_PROMPT_SECONDS = 0.5;

const sumSeconds = (prompts) => prompts.reduce((total, { seconds }) => total + seconds, 0);

/** Rebuild the inputs of `prompts`, which they edit in place. `onChange` is as for `HandleEditor`. */
function showPromptInputs(prompts, { requiresSeconds, placeholder }, onChange) {
  const rows = prompts.map((prompt, index) => {
    const textInput = createElement("input", { className: "grow", value: prompt.text, required: true, dir: "auto", placeholder });
    textInput.ariaLabel = index ? `Prompt ${index + 1}` : "Prompt";
    textInput.setAttribute("list", "example-prompts");
    const secondsInput = createElement("input", { type: "number", step: "any", min: MIN_PROMPT_SECONDS, placeholder: "auto" });
    Object.assign(secondsInput, { value: prompt.seconds ?? "", required: requiresSeconds, ariaLabel: `Seconds of action ${index + 1}` });
    textInput.oninput = secondsInput.oninput = () => {
      Object.assign(prompt, { text: textInput.value, seconds: secondsInput.valueAsNumber || null });
      onChange(null, { keepsInputs: true });
    };
    const removeButton = createElement("button", { type: "button", className: "small", hidden: prompts.length === 1 }, "\u00d7");
    Object.assign(removeButton, { ariaLabel: `Remove action ${index + 1}`, onclick: () => onChange(prompt) });
    return createElement("div", { className: "row" }, textInput, secondsInput, "s", removeButton);
  });
  getElement("prompt-list").replaceChildren(...rows);
}

/** This class draws the prompts, the handles and the playhead on one time axis. */
class Timeline {
  #element = getElement("timeline");
  #playhead = createElement("i", { id: "playhead" });
  #totalSeconds = 1;
  #onSeek;
  #onChange;

  /** `onSeek` receives the time of a click, and `onChange` is called after a boundary has been dragged. */
  constructor(onSeek, onChange) {
    this.#onSeek = onSeek;
    this.#onChange = onChange;
  }

  /** Rebuild the timeline of `totalSeconds` from `prompts` and `handles`. */
  showDraft(prompts, handles, totalSeconds, personColors) {
    this.#totalSeconds = totalSeconds;
    const segments = prompts.map(({ text }) => {
      const segment = createElement("div", { className: "segment", title: text }, createElement("span", { dir: "auto" }, text));
      segment.firstChild.onclick = (event) => this.#onSeek(this.#pointerToSeconds(event));
      return segment;
    });
    const resizeSegments = () => segments.forEach((segment, index) => (segment.style.flex = `${10 * (prompts[index].seconds ?? 1)} 0 0`));
    resizeSegments();
    segments.slice(0, -1).forEach((segment, index) => {
      const boundary = segment.appendChild(createElement("div", { className: "boundary", title: "Drag to retime" }));
      const dragBoundary = (event) => {
        this.#moveBoundary(prompts, index, event);
        resizeSegments();
      };
      bindDrag(boundary, dragBoundary, () => this.#onChange());
    });
    const keyMarks = handles.map(({ person, seconds }) =>
      this.#positionMark(setColorVariable(createElement("i", { className: "key-mark" }), personColors[person]), seconds),
    );
    this.#element.replaceChildren(...segments, ...keyMarks, this.#playhead);
  }

  /** Move the playhead to `seconds`. */
  setPlayhead(seconds) {
    this.#positionMark(this.#playhead, seconds);
  }

  #positionMark(element, seconds) {
    element.style.left = `${Math.min((100 * seconds) / this.#totalSeconds, 99.7)}%`;
    return element;
  }

  #pointerToSeconds({ clientX }) {
    const { left, width } = this.#element.getBoundingClientRect();
    return ((clientX - left) / width) * this.#totalSeconds;
  }

  /** Move the end of `prompts[index]` to the pointer, keeping the sum of its duration and the next prompt's. */
  #moveBoundary(prompts, index, event) {
    const pairSeconds = sumSeconds(prompts.slice(index, index + 2));
    const seconds = Math.round(10 * (this.#pointerToSeconds(event) - sumSeconds(prompts.slice(0, index)))) / 10;
    prompts[index].seconds = roundToHundredths(Math.max(Math.min(seconds, pairSeconds - MIN_PROMPT_SECONDS), MIN_PROMPT_SECONDS));
    prompts[index + 1].seconds = roundToHundredths(pairSeconds - prompts[index].seconds);
  }
}
