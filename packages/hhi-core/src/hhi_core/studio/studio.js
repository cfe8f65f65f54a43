// The studio page. The server holds the results and the cast; each tab holds its own draft of the next request.

const DISCONNECTED_MESSAGE = "The studio has stopped. This page reconnects when it starts again on the same port.";
/** If the characters take longer than this to fit, the built-in body is shown in the meantime. */
const CHARACTER_TIMEOUT_MS = 500;

/** This class connects the draft, the results and the view to the server. */
class Studio {
  #config = readEmbeddedJson("studio-config");
  #poller = new StatePoller((state) => this.#showState(state));
  #viewer;
  #controls;
  #editor;
  #uploader;
  #state = {};
  #results = [];
  #selectedResult = null;
  /** This counts the calls of `#showScene`, so that the response to an outdated one is discarded. */
  #sceneRequestId = 0;
  /** This message concerns only this tab, and replaces the server's until the next action. */
  #localMessage = "";

  constructor(viewer) {
    this.#viewer = viewer;
    this.#controls = new PlaybackControls(viewer);
    this.#editor = new DraftEditor(this.#config, viewer, this.#controls, () => this.#handleModelChange());
    this.#uploader = new FileUploader(this.#config, this.#runAction, (uploadId) => this.#editor.selectMesh(uploadId));
  }

  /** Restore the draft and the selection, and start rendering and polling. */
  async startStudio() {
    document.title = "hhi studio";
    document.querySelector("main").append(getElement("activity"));
    this.#state = await requestJson("state");
    this.#uploader.showCast(this.#state.cast);
    await this.#refreshResults();
    const result = this.#results.find(({ id }) => `#${id}` === location.hash) ?? this.#results.at(-1);
    const recipe = result?.recipe ?? { prompts: [{ text: "", seconds: null }] };
    this.#editor.loadDraft(JSON.parse(sessionStorage.getItem("draft")) ?? recipeToDraft(recipe, this.#config.fps));
    // The idle scene needs no worker, so the page appears at once.
    this.#displayScene(null, await this.#fetchScene(null, false));
    this.#controls.setPlaying(false);
    this.#bindControls();
    this.#viewer.startRenderLoop((deltaSeconds) => {
      this.#controls.advanceTime(deltaSeconds);
      this.#editor.updatePlayhead();
    });
    this.#selectResult(result);
    this.#loadSuggestions();
    this.#poller.pollState();
  }

  #bindControls() {
    bindCopyButton();
    getElement("recipe-form").onsubmit = (event) => {
      event.preventDefault();
      const { draft } = this.#editor;
      if (event.submitter === getElement("more-button")) this.#editor.loadDraft({ ...draft, seed: draft.seed + draft.seedCount });
      this.#runAction(async () => sendRequest("generate", { recipe: this.#editor.buildRecipe(), seed_count: draft.seedCount }));
    };
    getElement("cancel-button").onclick = () => this.#runAction(() => sendRequest("cancel", {}));
    getElement("reuse-button").onclick = () => {
      this.#editor.loadDraft({ ...recipeToDraft(this.#selectedResult.recipe, this.#config.fps), seedCount: 1 });
      this.#loadSuggestions();
      getElement("prompt-list").querySelector("input").focus();
    };
    getElement("delete-button").onclick = () => {
      const { id } = this.#selectedResult;
      if (confirm("Delete this result from the studio's directory?")) this.#runAction(() => sendRequest(`results/${id}/delete`, {}));
    };
  }

  /** Run the user's asynchronous `action`, display its error if it fails, and refresh the state. */
  #runAction = async (action) => {
    this.#localMessage = "";
    await action().catch(this.#reportError);
    await this.#poller.refreshState();
  };

  #reportError = (error) => (this.#localMessage = error.message);

  #handleModelChange() {
    this.#loadSuggestions();
    // Handles are placed on the displayed people, so there must be as many as the model generates.
    if (this.#selectedResult?.person_count !== this.#editor.model.person_count) this.#selectResult(null);
  }

  async #loadSuggestions() {
    const { model } = this.#editor.draft;
    this.#editor.showSuggestions([]);
    const examplePrompts = await requestJson(`models/${model}/prompts`, {}).catch(this.#reportError);
    if (Array.isArray(examplePrompts) && model === this.#editor.draft.model) this.#editor.showSuggestions(examplePrompts);
  }

  /** Update the page from the server's `state`, which is null if the server is unreachable. */
  #showState(state) {
    if (!state) return setText("message", DISCONNECTED_MESSAGE);
    const previousState = this.#state;
    this.#state = state;
    const message = this.#localMessage || state.message || (this.#selectedResult?.warnings ?? []).join(" ");
    if (message && message !== getElement("message").textContent) {
      setText("message", message);
      getElement("message").scrollIntoView({ block: "nearest" });
    } else setText("message", message);
    for (const elementId of ["generate-button", "more-button"]) getElement(elementId).disabled = state.isGenerating;
    this.#showProgress(state.activities.find(({ total }) => total > 1) ?? state.activities[0]);
    if (state.resultsVersion !== previousState.resultsVersion) this.#handleResultsChange().catch(this.#reportError);
    if (JSON.stringify(state.cast) !== JSON.stringify(previousState.cast)) {
      this.#uploader.showCast(state.cast);
      this.#showScene();
    }
  }

  #showProgress(activity) {
    getElement("activity").hidden = !activity;
    if (!activity) return;
    setText("activity-label", activity.label);
    // The running step counts as half done.
    document.querySelector("progress").value = (activity.completed + 0.5) / activity.total;
  }

  async #refreshResults() {
    this.#results = await requestJson("results");
    showResultGrids(this.#results, this.#config.models, (result) => this.#selectResult(result));
    highlightTile(this.#selectedResult?.id);
  }

  /** Select the first result of a new request, or the newest result if the selected one has been deleted. */
  async #handleResultsChange() {
    const knownIds = new Set(this.#results.map(({ id }) => id));
    await this.#refreshResults();
    const newResult = this.#results.findLast(({ id, batch_id }) => id === batch_id && !knownIds.has(id));
    const isDeleted = this.#selectedResult && !this.#results.some(({ id }) => id === this.#selectedResult.id);
    if (newResult || isDeleted) this.#selectResult(newResult ?? this.#results.at(-1), Boolean(newResult));
  }

  /** Show `result`, or the idle people. Playback continues at the same time, or restarts if `shouldRestart`. */
  #selectResult(result, shouldRestart = !this.#selectedResult) {
    this.#selectedResult = result ?? null;
    highlightTile(result?.id);
    history.replaceState(null, "", `#${result?.id ?? ""}`);
    return this.#showScene(shouldRestart && Boolean(result));
  }

  /** Show the selected result on the cast, and its downloads. */
  async #showScene(shouldRestart = false) {
    const requestId = ++this.#sceneRequestId;
    const result = this.#selectedResult;
    try {
      // The previous result's downloads must not stay usable under the new selection.
      getElement("details").inert = true;
      const commands = result && (await requestJson(`results/${result.id}/commands`));
      const castScene = this.#fetchScene(result, this.#state.cast.characters.length > 0);
      const timeout = this.#state.cast.characters.length ? [sleep(CHARACTER_TIMEOUT_MS)] : [];
      const firstScene = (await Promise.race([castScene.catch(() => null), ...timeout])) ?? (await this.#fetchScene(result, false));
      if (requestId !== this.#sceneRequestId) return;
      this.#displayScene(result, firstScene);
      if (result) showDownloads(result.id, commands, this.#runAction);
      Object.assign(getElement("details"), { hidden: !result, inert: false });
      if (shouldRestart) this.#controls.pauseAtFrame(0);
      if (shouldRestart && result.recipe.constraints.length) this.#controls.showOverview();
      if (shouldRestart || !result) this.#controls.setPlaying(shouldRestart);
      const finalScene = await castScene;
      if (finalScene !== firstScene && requestId === this.#sceneRequestId) this.#displayScene(result, finalScene);
    } catch (error) {
      if (requestId === this.#sceneRequestId) this.#reportError(error);
    }
  }

  /** Return the decoded scene of `result`, or of the idle people if it is null. */
  async #fetchScene(result, hasCharacters) {
    const scene = await requestJson("scene", { model: this.#editor.draft.model, result_id: result?.id, has_characters: hasCharacters });
    return { ...scene, clip: await unpackPayload(scene.clip, createArrayLoader((arrayId) => scene.arrays[arrayId])) };
  }

  #displayScene(result, { clip, attribution }) {
    this.#controls.loadClip(clip);
    setText("caption", result ? `${result.caption} \u00b7 seed ${result.recipe.seed}` : "Describe an action, then press Generate");
    setText("attribution", attribution);
    this.#editor.showDraft({ keepsInputs: true });
  }
}

await startViewer((viewer) => new Studio(viewer).startStudio());
getElement("prompt-list").querySelector("input")?.focus({ preventScroll: true });
