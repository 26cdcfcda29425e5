// Saves a plot as SVG or PNG. A picture is an img of matplotlib's SVG, or an svg of plots.js.

const PNG_WIDTH = 1600; // pixels

function titleOf(picture) {
  return picture.alt ?? picture.getAttribute("aria-label");
}

function svgAddress(picture) {
  if (picture.src) {
    return picture.src;
  }
  const text = new XMLSerializer().serializeToString(picture);
  return `data:image/svg+xml;charset=utf-8,${encodeURIComponent(text)}`;
}

async function pngAddress(picture) {
  const image = element("img", { src: svgAddress(picture) });
  await image.decode();
  const height = Math.round((PNG_WIDTH * image.naturalHeight) / image.naturalWidth);
  const canvas = element("canvas", { width: PNG_WIDTH, height });
  canvas.getContext("2d").drawImage(image, 0, 0, PNG_WIDTH, height);
  return canvas.toDataURL("image/png");
}

function saveButtons(picture) {
  const button = (format, addressOf) => {
    const save = async () => {
      const stem = titleOf(picture).replace(/[^\p{L}\p{N}_.]+/gu, "-");
      const download = `${stem}.${format.toLowerCase()}`;
      element("a", { href: await addressOf(picture), download }).click();
    };
    return element("button", { onclick: save, title: `Save this plot as ${format}` }, format);
  };
  const buttons = [button("SVG", svgAddress), button("PNG", pngAddress)];
  return element("figcaption", { className: "save" }, "Save", ...buttons);
}

for (const picture of document.querySelectorAll("figure > img")) {
  picture.after(saveButtons(picture));
}
