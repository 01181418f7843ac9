// The chart of allocations by size.

const SIZE_LABEL_WIDTH = 40;

function drawSpread(element, chart) {
  const x = chart.bounds.map((bound) => `≤${bound / unitFor(bound).bytes}<br>${unitFor(bound).name}`);
  const traces = chart.libraries.map((library, index) => ({
    type: "bar",
    name: asText(library.name),
    x,
    y: chart.counts[index],
    marker: { color: library.colour, line: { width: 0 } },
    hovertemplate: "%{y:,d}",
  }));
  const dtick = Math.ceil((x.length * SIZE_LABEL_WIDTH) / Math.max(element.clientWidth - 82, 1));
  const more = {
    xaxis: { type: "category", fixedrange: true, tickfont: { size: 10 }, tickangle: 0, dtick },
    yaxis: { title: { text: "allocations" }, rangemode: "tozero" },
    barmode: "stack",
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { namelength: 60, bgcolor: themeColour("card") },
  };
  return Plotly.react(element, traces, layout(element, more), CONFIG);
}
