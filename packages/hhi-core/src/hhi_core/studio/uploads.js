// Dropped and chosen files: characters, their bone mapping, and object meshes.

const getUploadName = (uploadId) => uploadId.split("/").at(-1);

/** This class uploads files, and displays the cast, which is the server's list of characters. */
class FileUploader {
  #config;
  #runAction;
  #onMesh;
  #cast = { characters: [], mapping: null };

  /** `runAction` runs an asynchronous function and displays its error. `onMesh` receives an uploaded mesh's id. */
  constructor(config, runAction, onMesh) {
    this.#config = config;
    this.#runAction = runAction;
    this.#onMesh = onMesh;
    const { character, mapping, mesh } = config.uploadSuffixes;
    for (const [kind, suffixes] of [["character", [...character, ...mapping]], ["mesh", mesh]]) {
      const input = Object.assign(getElement(`${kind}-input`), { accept: suffixes.join() });
      getElement(`${kind}-button`).onclick = () => input.click();
      input.onchange = () => {
        this.#addFiles([...input.files], kind);
        input.value = "";
      };
    }
    document.ondragover = document.ondragleave = document.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("is-dragging", event.type === "dragover");
      if (event.type === "drop") this.#addFiles([...event.dataTransfer.files], event.target.closest("#object-settings") ? "mesh" : "character");
    };
  }

  /** Upload `files`. A file whose suffix fits several kinds, as .glb does, is of `preferredKind`. */
  #addFiles(files, preferredKind) {
    const { uploadSuffixes, maxUploadMegabytes, personColors } = this.#config;
    this.#runAction(async () => {
      const cast = structuredClone(this.#cast);
      for (const file of files) {
        if (file.size > maxUploadMegabytes * 2 ** 20) throw new Error(`${file.name} is over ${maxUploadMegabytes} MB; reduce its meshes or textures`);
        const hasSuffix = (kind) => uploadSuffixes[kind].some((suffix) => file.name.toLowerCase().endsWith(suffix));
        const kind = [preferredKind, ...Object.keys(uploadSuffixes)].find(hasSuffix) ?? preferredKind;
        const uploadId = await requestJson(`uploads/${kind}?name=${encodeURIComponent(file.name)}`, file);
        if (kind === "mesh") this.#onMesh(uploadId);
        else if (kind === "mapping") cast.mapping = uploadId;
        else cast.characters = [...cast.characters, uploadId].slice(-personColors.length);
      }
      if (JSON.stringify(cast) !== JSON.stringify(this.#cast)) await sendRequest("cast", cast);
    });
  }

  /** Display `cast`, with buttons that remove a file or swap the two characters. */
  showCast(cast) {
    this.#cast = cast;
    const { characters, mapping } = cast;
    const createButton = (text, ariaLabel, changes) =>
      createElement("button", { ariaLabel, onclick: () => this.#runAction(() => sendRequest("cast", { ...cast, ...changes })) }, text);
    const createRow = (role, uploadId, ...buttons) =>
      createElement("div", { className: "row" }, createElement("span", { className: "swatch grow" }, `${role}: ${getUploadName(uploadId)}`), ...buttons);
    const rows = characters.map((uploadId, index) => {
      const swapButtons = index ? [createButton("Swap", "Swap the characters", { characters: characters.toReversed() })] : [];
      const removeButton = createButton("\u00d7", "Remove the character", { characters: characters.toSpliced(index, 1) });
      const row = createRow(characters.length > 1 ? `Person ${index + 1}` : "Everyone", uploadId, ...swapButtons, removeButton);
      return setColorVariable(row, this.#config.personColors[index]);
    });
    if (mapping) rows.push(createRow("Bone mapping", mapping, createButton("\u00d7", "Remove the mapping", { mapping: null })));
    getElement("character-list").replaceChildren(...rows);
  }
}
