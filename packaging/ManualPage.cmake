# Turns docs/reference.md into a manual page.
function(write_manual_page reference version page)
  file(READ "${reference}" text)
  string(FIND "${text}" "```" first_fence)
  string(SUBSTRING "${text}" ${first_fence} -1 text)
  string(REPLACE "\\" "\\e" text "${text}")
  string(REPLACE "-" "\\-" text "${text}")
  string(REGEX REPLACE "\n([.'])" "\n\\\\&\\1" text "${text}")
  string(REGEX REPLACE "```\n\n## ([a-z]+)\n\n```\n" ".SH lockstep \\1\n" text "${text}")
  string(REPLACE "```\n\n## Shared flags\n\n```\n" ".SH SHARED FLAGS\n" text "${text}")
  string(REPLACE "```\n" "" text "${text}")
  file(WRITE "${page}" ".TH LOCKSTEP 1 \"\" \"Lockstep ${version}\"
.SH NAME
lockstep \\- train neural networks on many ranks, with the same bits every time
.SH DESCRIPTION
.nf
${text}.fi
.SH SEE ALSO
.BR mpirun (1),
.BR srun (1).
The manual is in share/doc/lockstep, and examples and Slurm scripts are in share/lockstep.
")
endfunction()
