// Where each device of the map goes. Devices sit in tiles (a TP group or a node), and tiles in
// labelled bands (a stage) that wrap. Cells shrink until the map fits its height.

const CELL_SIZES = [26, 22, 18, 15, 12, 10, 8, 6, 5, 4, 3];
const WANTED_HEIGHT = 520;
const MAX_STRETCH = 1.5; // cells widen this much to fill the line
const LABEL_WIDTH = 56;
const MARGIN = 6; // room for the markers of devices at the edge

function arrange(bands, width, size) {
  const largest = bands.reduce((most, band) => band.tiles.reduce((n, tile) => Math.max(n, tile.length), most), 1);
  const left = MARGIN + (bands.some((band) => band.label) ? LABEL_WIDTH : 0);
  const room = width - left - MARGIN;
  const across = Math.min(largest <= 4 || size > 8 ? largest : Math.ceil(largest / 2), 16, Math.floor(room / size));
  const gap = Math.ceil(size / 3);
  const tileWidth = across * size + gap;
  const tileHeight = Math.ceil(largest / across) * size + Math.ceil(gap / 2);
  const tilesInLine = Math.max(1, Math.floor((room + gap) / tileWidth));
  const cells = [];
  const labels = [];
  let top = MARGIN;
  let wraps = false;
  for (const { label, tiles } of bands) {
    labels.push({ label, y: top + Math.max(size, 10) / 2 });
    tiles.forEach((tile, t) =>
      tile.forEach((device, d) => {
        const x = left + (t % tilesInLine) * tileWidth + (d % across) * size;
        const y = top + Math.floor(t / tilesInLine) * tileHeight + Math.floor(d / across) * size;
        cells.push({ device, x, y });
      }),
    );
    const lines = Math.ceil(tiles.length / tilesInLine);
    wraps ||= lines > 1 && Boolean(label);
    top += Math.max(14, lines * tileHeight) + (lines > 1 ? 6 : 0);
  }
  const used = Math.min(tilesInLine, Math.max(...bands.map((band) => band.tiles.length))) * tileWidth - gap;
  const stretch = Math.min(MAX_STRETCH, room / used);
  for (const cell of cells) cell.x = left + Math.round((cell.x - left) * stretch);
  return { size, wide: Math.floor(size * stretch), cells, labels, wraps, height: top + MARGIN };
}

/** The largest cells that fit, with each stage on one line if cells can stay legible that way. */
export function layOut(bands, width) {
  let firstFit;
  let layout;
  for (const size of CELL_SIZES) {
    if (firstFit && size < 6) break;
    layout = arrange(bands, width, size);
    if (layout.height > WANTED_HEIGHT) continue;
    if (!layout.wraps) return layout;
    firstFit ??= layout;
  }
  return firstFit ?? layout;
}
