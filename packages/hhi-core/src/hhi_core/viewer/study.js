// The user study page: a participant's trial order, the questions, the stored progress and the CSV download.

const CSV_HEADER = ["study", "participant", "left", "right", "question", "choice"];

/** Return a uniformly random permutation of `items`. */
function shuffleItems(items) {
  const shuffledItems = [...items];
  for (let index = shuffledItems.length - 1; index > 0; index--) {
    const swapIndex = Math.floor(Math.random() * (index + 1));
    [shuffledItems[index], shuffledItems[swapIndex]] = [shuffledItems[swapIndex], shuffledItems[index]];
  }
  return shuffledItems;
}

/** Return the state of a new participant: a random identifier, trials in random order with random sides, no answers. */
function createParticipantState({ prompts, pairCount }) {
  const trials = prompts.flatMap(({ clipIds }, promptIndex) =>
    clipIds.flatMap((_, firstIndex) =>
      clipIds.slice(0, firstIndex).map((_, secondIndex) => ({
        promptIndex,
        paneIndices: shuffleItems([firstIndex, secondIndex]),
      })),
    ),
  );
  const randomBytes = crypto.getRandomValues(new Uint8Array(6));
  // The prefix prevents a spreadsheet from parsing the identifier as a number.
  const participantId = `p${Array.from(randomBytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
  return { participantId, trials: shuffleItems(trials).slice(0, pairCount ?? undefined), answers: [] };
}

/** Return the answers of `state` as CSV. Every cell is a generated identifier, so none needs quoting or escaping. */
function formatAnswersCsv({ studyId, prompts }, { participantId, trials, answers }) {
  const rows = answers.flatMap((choices, trialIndex) => {
    const { promptIndex, paneIndices } = trials[trialIndex];
    const clipIds = paneIndices.map((paneIndex) => prompts[promptIndex].clipIds[paneIndex]);
    return Object.entries(choices).map((entry) => [studyId, participantId, ...clipIds, ...entry]);
  });
  return [CSV_HEADER, ...rows].map((cells) => `${cells.join(",")}\r\n`).join("");
}

/** This class shows a participant's trials one at a time, and records the answers. */
class StudyPlayer {
  #viewer;
  #study;
  #storageKey;
  #state;
  /** This is the decoded pair of the current trial. It is null during decoding and after the last trial. */
  #clip = null;
  /** This is the playback position in `#clip`, as a fractional frame index. */
  #frame = 0;
  /** These are the choices of the current trial, by question identifier. */
  #choices = {};

  constructor(viewer, study) {
    this.#viewer = viewer;
    this.#study = study;
    this.#storageKey = `study-${study.studyId}`;
  }

  /** Restore or create the participant's state, and play the first unanswered trial in a loop. */
  async startStudy() {
    document.title = "User study";
    getElement("attribution").textContent = this.#study.licenceNotice;
    this.#state = this.#loadState() ?? createParticipantState(this.#study);
    this.#saveState();
    const questionElements = Object.entries(this.#study.questions).map((entry) => this.#createQuestion(...entry));
    getElement("questions").append(...questionElements);
    this.#bindControls();
    await this.#showTrial();
  }

  /** Return the stored state, or null if there is none or the browser blocks storage. */
  #loadState() {
    try {
      return JSON.parse(localStorage.getItem(this.#storageKey));
    } catch {
      return null;
    }
  }

  /** Store the state, or display a warning if the browser blocks storage. */
  #saveState() {
    try {
      localStorage.setItem(this.#storageKey, JSON.stringify(this.#state));
    } catch {
      const warning = "This browser cannot save your progress. Do not reload the page.";
      getElement("attribution").textContent = `${warning}\n${this.#study.licenceNotice}`.trim();
    }
  }

  /** Return the element that holds `questionText` and one toggle button for each choice. */
  #createQuestion(questionId, questionText) {
    const groupElement = Object.assign(document.createElement("div"), { role: "group", ariaLabel: questionText });
    const choiceLabels = { left: "A", ...(this.#study.allowTies && { tie: "Equal" }), right: "B" };
    const buttons = Object.entries(choiceLabels).map(([choice, label]) => {
      const button = Object.assign(document.createElement("button"), { textContent: label });
      Object.assign(button.dataset, { questionId, choice });
      button.onclick = () => {
        this.#choices[questionId] = choice;
        this.#updateControls();
      };
      return button;
    });
    const textElement = Object.assign(document.createElement("span"), { textContent: questionText, dir: "auto" });
    groupElement.append(textElement, ...buttons);
    return groupElement;
  }

  /** Update the buttons and the progress label from the state and the current choices. */
  #updateControls() {
    const { trials, answers } = this.#state;
    const isComplete = answers.length === trials.length;
    for (const button of getElement("questions").querySelectorAll("button")) {
      button.ariaPressed = this.#choices[button.dataset.questionId] === button.dataset.choice;
      button.disabled = !this.#clip;
    }
    getElement("next-button").disabled = !Object.keys(this.#study.questions).every((id) => id in this.#choices);
    getElement("download-button").disabled = answers.length === 0;
    getElement("progress-label").textContent = isComplete ? "" : `${answers.length + 1} / ${trials.length}`;
    for (const elementId of ["questions", "replay-button", "next-button"]) getElement(elementId).hidden = isComplete;
    getElement("restart-button").hidden = !isComplete;
    document.body.classList.toggle("is-complete", isComplete);
  }

  /** Decode and play the first unanswered trial, or show the completion message. */
  async #showTrial() {
    this.#clip = null;
    this.#choices = {};
    this.#viewer.renderer.setAnimationLoop(null);
    this.#updateControls();
    const trial = this.#state.trials[this.#state.answers.length];
    if (!trial) {
      getElement("caption").textContent = "Thank you. You have answered every question.";
      getElement("note").textContent = "Download the CSV file and send it to the person who invited you.";
      return;
    }
    const group = await unpackPayload(readEmbeddedJson(`clip-${trial.promptIndex}`));
    // Contact and constraint markers are omitted, because participants would rate them instead of the motion.
    const panes = trial.paneIndices.map((paneIndex) => ({ ...group.panes[paneIndex], numContacts: 0, constraints: null }));
    this.#clip = { ...group, panes };
    this.#viewer.loadScene(this.#clip);
    this.#frame = 0;
    showFrame(this.#viewer, this.#clip, 0, null);
    getElement("caption").textContent = this.#study.prompts[trial.promptIndex].caption;
    getElement("note").textContent = this.#study.instructions;
    this.#updateControls();
    this.#viewer.startRenderLoop((deltaSeconds) => {
      this.#frame = (this.#frame + deltaSeconds * this.#clip.fps) % this.#clip.numFrames;
      showFrame(this.#viewer, this.#clip, this.#frame, null);
    });
  }

  /** Download the submitted answers as a CSV file that is named after the participant. */
  #downloadAnswers() {
    const csvBlob = new Blob([formatAnswersCsv(this.#study, this.#state)], { type: "text/csv" });
    downloadBlob(csvBlob, `answers-${this.#state.participantId}.csv`);
  }

  /** Register the event handlers of the buttons and of storage changes. */
  #bindControls() {
    getElement("replay-button").onclick = () => (this.#frame = 0);
    getElement("download-button").onclick = () => this.#downloadAnswers();
    getElement("next-button").onclick = () => {
      this.#state.answers.push(this.#choices);
      this.#saveState();
      this.#showTrial();
    };
    getElement("restart-button").onclick = () => {
      if (!confirm("This deletes the answers from the browser. Have you downloaded them?")) return;
      this.#state = createParticipantState(this.#study);
      this.#saveState();
      this.#showTrial();
    };
    // A second tab with stale state would overwrite the answers of the first.
    window.onstorage = (event) => event.key === this.#storageKey && location.reload();
  }
}

await startViewer((viewer) => new StudyPlayer(viewer, readEmbeddedJson("study")).startStudy());
