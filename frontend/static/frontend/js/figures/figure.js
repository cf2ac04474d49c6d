// An element that draws the JSON in its `data-figure` attribute, and again when that, its width
// or the theme changes. Subclasses define `draw(data)`.

const darkPreference = matchMedia("(prefers-color-scheme: dark)");

export class Figure extends HTMLElement {
  static observedAttributes = ["data-figure"];
  #frame = 0;
  #width = 0;
  #redraw = () => this.redraw();
  #sizes = new ResizeObserver(() => this.clientWidth !== this.#width && this.redraw());

  connectedCallback() {
    this.#sizes.observe(this);
    document.addEventListener("theme", this.#redraw);
    darkPreference.addEventListener("change", this.#redraw);
  }

  disconnectedCallback() {
    this.#sizes.disconnect();
    document.removeEventListener("theme", this.#redraw);
    darkPreference.removeEventListener("change", this.#redraw);
  }

  attributeChangedCallback() {
    this.redraw();
  }

  redraw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => {
      this.#width = this.clientWidth;
      if (this.#width) this.draw(JSON.parse(this.dataset.figure));
    });
  }
}

/** A design token's colour in the present theme. Only an element resolves `light-dark()`. */
export function colour(token, opacity = 1) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${token})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return `rgba(${red}, ${green}, ${blue}, ${opacity})`;
}
