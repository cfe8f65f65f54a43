// The grid of results, and the downloads and the command of the selected one.

/** Rebuild the grids of `results`, one for each request and newest first. `onSelect` receives a clicked result. */
function showResultGrids(results, models, onSelect) {
  // Existing tiles are reused, so that their images are not fetched again.
  const tilesById = new Map([...document.querySelectorAll(".tile")].map((tile) => [tile.value, tile]));
  const createTile = (result) => {
    const image = createElement("img", { loading: "lazy", alt: "", src: `results/${result.id}/thumbnail` });
    const label = createElement("span", {}, `Seed ${result.recipe.seed}`);
    return createElement("button", { className: "tile", value: result.id, onclick: () => onSelect(result) }, image, label);
  };
  const batches = [...Map.groupBy(results, (result) => result.batch_id).values()].reverse();
  const elements = batches.flatMap((batch) => {
    const [{ caption, recipe, seconds }] = batch;
    const details = [models[recipe.model]?.title ?? recipe.model, `${seconds.toFixed(1)} s`, ...(recipe.constraints.length ? ["directed"] : [])];
    return [
      createElement("h3", { dir: "auto" }, `${truncateCaption(caption)} `, createElement("small", {}, details.join(" \u00b7 "))),
      createElement("div", { className: "seed-grid" }, ...batch.map((result) => tilesById.get(result.id) ?? createTile(result))),
    ];
  });
  const emptyHint = createElement("p", { className: "hint" }, "Each seed that you generate is kept here.");
  getElement("result-list").replaceChildren(...(elements.length ? elements : [emptyHint]));
}

/** Mark the tile of `resultId` as selected. */
function highlightTile(resultId) {
  for (const tile of document.querySelectorAll(".tile")) tile.ariaPressed = tile.value === resultId;
}

/** Show a download button for each format in `commands`, and the command of the format that was last downloaded. */
function showDownloads(resultId, commands, runAction) {
  const buttons = Object.entries(commands).map(([format, command], index) => {
    const button = createElement("button", { className: index ? "" : "primary" }, format.toUpperCase());
    button.onclick = async () => {
      setText("command", command);
      button.disabled = true;
      await runAction(() => requestDownload(`results/${resultId}/export`, { format }));
      button.disabled = false;
    };
    return button;
  });
  getElement("format-buttons").replaceChildren(...buttons);
  setText("command", Object.values(commands)[0]);
}
