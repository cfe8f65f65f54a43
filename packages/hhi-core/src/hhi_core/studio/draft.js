// The draft: the settings of this tab's next request.

const DEFAULT_PROMPT_SECONDS = 3;
const SUGGESTION_COUNT = 3;
/** These are the form controls that hold one field of the draft each. */
const DRAFT_CONTROL_IDS = {
  seed: "seed-input",
  seedCount: "count-input",
  allowNearest: "nearest-checkbox",
  object: "object-select",
  meshUnit: "mesh-unit-select",
  meshUp: "mesh-up-select",
};
const VALUE_PROPERTIES = { checkbox: "checked", number: "valueAsNumber", "select-one": "value" };

/** Return the draft that edits the server's `recipe`. */
function recipeToDraft({ model, prompts, seed = 0, allow_nearest = false, object, mesh_unit, mesh_up, constraints = [] }, fps) {
  return {
    model,
    prompts: structuredClone(prompts),
    handles: constraintsToHandles(constraints, fps),
    seed,
    seedCount: 4,
    allowNearest: allow_nearest,
    object: object ?? "",
    meshUnit: mesh_unit ?? "",
    meshUp: mesh_up ?? "",
  };
}

/** This class owns the draft, and the form, timeline and handles that edit it. */
class DraftEditor {
  draft;
  #config;
  #controls;
  #timeline;
  #handleEditor;
  #onModelChange;

  /** `onModelChange` is called after the user has selected another model. */
  constructor(config, viewer, controls, onModelChange) {
    this.#config = config;
    this.#controls = controls;
    this.#onModelChange = onModelChange;
    this.#handleEditor = new HandleEditor(viewer, controls, config.personColors, this.#handleChange);
    this.#timeline = new Timeline((seconds) => controls.pauseAtFrame(Math.round(seconds * controls.clip.fps)), this.#handleChange);
    const modelOptions = Object.entries(config.models).map(([name, { title, summary }]) => new Option(`${title}: ${summary}`, name));
    getElement("model-select").append(...modelOptions);
    getElement("model-select").onchange = ({ target }) => this.#selectModel(target.value);
    getElement("add-prompt-button").onclick = () => this.#addPrompt();
    for (const button of document.querySelectorAll("#handle-buttons button")) button.onclick = () => this.#addHandles(button.value);
    for (const [field, elementId] of Object.entries(DRAFT_CONTROL_IDS)) {
      getElement(elementId).oninput = ({ target }) => {
        this.draft[field] = target[VALUE_PROPERTIES[target.type]];
        this.#handleChange(null, { keepsInputs: field !== "object" });
      };
    }
  }

  get model() {
    return this.#config.models[this.draft.model];
  }

  /** These are the prompts and the handles that the selected model can use. The others stay in the draft. */
  get #activePrompts() {
    return this.draft.prompts.slice(0, this.model.has_rollout ? undefined : 1);
  }
  get #activeHandles() {
    return this.draft.handles.filter(({ person }) => person < this.model.person_count);
  }

  /** This is the duration of the draft or, if the model is to choose it, of the displayed clip. */
  get #totalSeconds() {
    const { clip } = this.#controls;
    return sumSeconds(this.#activePrompts) || (clip ? Math.round((10 * (clip.numFrames - 1)) / clip.fps) / 10 : 0) || DEFAULT_PROMPT_SECONDS;
  }

  /** Replace the draft. An uninstalled model is replaced by the first one. */
  loadDraft(draft) {
    this.draft = { ...draft, model: draft.model in this.#config.models ? draft.model : Object.keys(this.#config.models)[0] };
    this.showDraft();
  }

  /** Return the server's recipe for the draft. */
  buildRecipe() {
    const { model, seed, allowNearest, object, meshUnit, meshUp } = this.draft;
    const constraints = handlesToConstraints(this.#activeHandles, this.#totalSeconds, this.#config.fps);
    const meshOptions = object.includes("/") ? { mesh_unit: meshUnit || null, mesh_up: meshUp || null } : {};
    const objectOptions = this.model.built_in_objects.length ? { object, ...meshOptions } : {};
    return { model, prompts: this.#activePrompts, seed, allow_nearest: allowNearest, constraints, ...objectOptions };
  }

  /** Remove `removedItem`, a prompt or a handle, if it is given. Then store and display the draft. */
  #handleChange = (removedItem, options) => {
    for (const field of ["prompts", "handles"]) this.draft[field] = this.draft[field].filter((item) => item !== removedItem);
    this.showDraft(options);
  };

  /** Store and display the draft. `keepsInputs` leaves the inputs as they are, so that typing is not interrupted. */
  showDraft({ keepsInputs = false } = {}) {
    if (!keepsInputs) this.#showInputs();
    sessionStorage.setItem("draft", JSON.stringify(this.draft));
    this.#timeline.showDraft(this.#activePrompts, this.#activeHandles, this.#totalSeconds, this.#config.personColors);
    this.#handleEditor.updateMarkers();
  }

  #showInputs() {
    const { draft, model } = this;
    const hasObjects = model.built_in_objects.length > 0;
    const hasMesh = draft.object.includes("/");
    if (hasObjects && !hasMesh && !model.built_in_objects.includes(draft.object)) [draft.object] = model.built_in_objects;
    const objectNames = [...model.built_in_objects, ...(hasMesh ? [draft.object] : [])];
    getElement("object-select").replaceChildren(...objectNames.map((name) => new Option(getUploadName(name), name)));
    getElement("object-settings").hidden = !hasObjects;
    getElement("mesh-settings").hidden = !hasMesh;
    getElement("model-select").value = draft.model;
    for (const [field, elementId] of Object.entries(DRAFT_CONTROL_IDS)) {
      const control = getElement(elementId);
      control[VALUE_PROPERTIES[control.type]] = draft[field];
    }
    const personSelect = getElement("person-select");
    if (personSelect.length !== model.person_count) {
      personSelect.replaceChildren(...Array.from({ length: model.person_count }, (_, index) => new Option(`Person ${index + 1}`)));
    }
    getElement("add-prompt-button").hidden = !this.#findRolloutModel() || draft.prompts.length >= this.#config.maxPromptCount;
    const requiresSeconds = this.#activePrompts.length > 1 || this.#activeHandles.length > 0;
    const placeholder = model.person_count > 1 ? "What do they do?" : "What does the person do?";
    showPromptInputs(this.#activePrompts, { requiresSeconds, placeholder }, this.#handleChange);
    this.#handleEditor.showHandles(this.#activeHandles);
  }

  /** Move the timeline's playhead to the playback position. */
  updatePlayhead() {
    this.#timeline.setPlayhead(this.#controls.seconds);
  }

  /** Offer `examplePrompts` as completions of every prompt, and a few of them as buttons that set the last prompt. */
  showSuggestions(examplePrompts) {
    getElement("example-prompts").replaceChildren(...examplePrompts.map((prompt) => new Option(prompt)));
    const startIndex = Math.floor(Math.random() * Math.max(examplePrompts.length - SUGGESTION_COUNT, 0));
    const buttons = examplePrompts.slice(startIndex, startIndex + SUGGESTION_COUNT).map((text) => {
      const onclick = () => {
        this.#activePrompts.at(-1).text = text;
        this.showDraft();
      };
      return createElement("button", { type: "button", title: text, onclick }, text);
    });
    getElement("suggestions").replaceChildren(...buttons);
  }

  /** Use the uploaded mesh `uploadId` as the object, with a model that takes one. */
  selectMesh(uploadId) {
    const modelName = this.#findModel(({ built_in_objects }) => built_in_objects.length);
    if (!modelName) throw new Error("no installed model takes an object; install interact-hoi");
    this.draft.object = uploadId;
    this.#selectModel(modelName);
  }

  /** Return the name of a model that satisfies `predicate`, preferring the selected one. */
  #findModel(predicate) {
    return [this.draft.model, ...Object.keys(this.#config.models)].find((name) => predicate(this.#config.models[name]));
  }

  #findRolloutModel() {
    return this.#findModel(({ has_rollout, person_count }) => has_rollout && person_count === this.model.person_count);
  }

  #selectModel(modelName) {
    const hasChanged = modelName !== this.draft.model;
    this.draft.model = modelName;
    this.showDraft();
    if (hasChanged) this.#onModelChange();
  }

  /** Append a prompt, and select a model that takes a sequence of them. */
  #addPrompt() {
    this.draft.prompts.push({ text: "", seconds: null });
    for (const prompt of this.draft.prompts) prompt.seconds ??= DEFAULT_PROMPT_SECONDS;
    this.#selectModel(this.#findRolloutModel());
    getElement("prompt-list").lastChild.firstChild.focus();
  }

  /** Add handles for `joint` of the selected person, fix the duration that their times refer to, and show them all. */
  #addHandles(joint) {
    const totalSeconds = this.#totalSeconds;
    this.draft.prompts[0].seconds ??= totalSeconds;
    const person = getElement("person-select").selectedIndex;
    this.draft.handles.push(...this.#handleEditor.createHandles(this.draft.handles, person, joint, totalSeconds));
    this.showDraft();
    this.#controls.showOverview();
  }
}
