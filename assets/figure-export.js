// Exports a Plotly chart as SVG or PNG when its button is clicked. It renders here, since the server has no browser.
window.isFigureExportInstalled ??= (() => {
  const textColor = "#1F2933";
  const printTemplate = {
    layout: {
      font: { color: textColor, family: "Arial, Helvetica, sans-serif" },
      paper_bgcolor: "white",
      plot_bgcolor: "white",
      xaxis: { showgrid: false, automargin: true },
      yaxis: { automargin: true },
    },
  };
  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-image]");
    if (!button) return;
    const chart = button.closest("[class*='st-key-figure-']").querySelector(".js-plotly-plot");
    if (!chart) return;
    const [name, caption] = [button.dataset.name, button.dataset.caption].map(decodeURIComponent);
    // The page theme is confined to the template, and the trace colours suit light and dark backgrounds.
    const figure = { data: chart.data, layout: { ...chart.layout, template: printTemplate } };
    window.downloadPlotlyFigure(figure, chart.layout.width, `${name}.${button.dataset.image}`, caption);
  });
  return true;
})();
