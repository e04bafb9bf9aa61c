// The page follows a stream until the reader scrolls up.

import { $ } from "./dom.js";

let following = true;
let scrolledTo = 0;

export function follow() {
  following = true;
}

$("scroller").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  const atEnd = scrollHeight - scrollTop - clientHeight < 24;
  following = atEnd || (following && scrollTop >= scrolledTo);
  scrolledTo = scrollTop;
};
const growth = new ResizeObserver(() => {
  if (following) $("scroller").scrollTop = $("scroller").scrollHeight;
});
growth.observe($("log"));
growth.observe($("scroller"));
