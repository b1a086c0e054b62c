// How tokens and their probabilities are written out.

export const ALTERNATIVES = 5; // that are asked for with each token
export const BROKEN = "\ufffd"; // the server's spelling of bytes that are not a whole character

export const isPartial = (token) => token.token.includes(BROKEN);
export const bitsOf = (logprob) => -logprob / Math.LN2;

export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

/** White space is made visible, and a part of a character is given as its bytes. */
export function spelling(token) {
  if (!token.token) return `#${token.token_id}`;
  if (isPartial(token)) return `<${token.bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ")}>`;
  return token.token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
}
