# Joins the help texts of the commands, each after a line "@ NAME". A flag that several describe in
# the same words stands once, at the end.
function add(kind, text) { kinds[++count] = kind; texts[count] = text }
function heading(title) { printf "```\n\n## %s\n\n```\n", title }

/^@ / { add("command", $2); next }
/^  --/ { add("flag", $0); next }
/^    +[^ ]/ && kinds[count] == "flag" { texts[count] = texts[count] "\n" $0; next }
/^[A-Z][A-Za-z ]*:$/ && $0 != "Examples:" { add("topic", $0); next }
{ add($0 == "" ? "blank" : "text", $0) }

END {
  for (i = 1; i <= count; i++) if (kinds[i] == "flag") uses[texts[i]]++
  for (i = 1; i <= count; i++) {
    if (kinds[i] == "command") {
      heading(texts[i])
      gap = topic = names = ""
    } else if (kinds[i] == "blank") {
      gap = "\n"
    } else if (kinds[i] == "topic") {
      topic = texts[i] "\n"
    } else if (kinds[i] == "flag" && uses[texts[i]] > 1) {
      split(texts[i], words, /[ \n]+/)
      line = names; sub(/.*\n/, "", line)
      names = names (length(line words[2]) > 90 ? "\n " : "") " " words[2]
      if (!listed[texts[i]]++) shared = shared texts[i] "\n"
    } else {
      if (texts[i] == "Examples:") {
        printf "\nShared flags:\n %s\n", names
        topic = ""
      }
      printf "%s%s%s\n", gap, topic, texts[i]
      gap = topic = ""
    }
  }
  heading("Shared flags")
  printf "%s```\n", shared
}
