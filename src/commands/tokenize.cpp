#include "src/data/tokenizer/tokenize.h"
#include "io/folders.h"
#include "io/token_writer.h"
#include "ops/base/machine.h"
#include "src/commands/command.h"
#include "src/data/data_kind.h"

namespace lockstep {

ExitStatus run_tokenize(Job& job, CommandLine& flags) {
  std::vector<io::Path> files;
  io::Path tokenizer_path;
  io::Path out;
  TextFormat format;
  Index threads = std::min<Index>(core_quota(), static_cast<Index>(allowed_cores().count()));
  flags.operand({.placeholder = "TEXT",
                 .parse =
                     [&](const std::string& name) {
                       std::ranges::copy(io::text_files_named_by(name).files,
                                         std::back_inserter(files));
                     },
                 .repeats = true});
  flags.add("tokenizer", cli::file_or_model_folder(tokenizer_path), "",
            "A tokenizer.json, or the folder of a Hugging Face model.");
  flags.add("out", cli::path(out), "", "The .npy file to write.");
  flags.add("text-field", cli::once(cli::text(format.field, "NAME")), "text",
            "The field of JSON Lines that holds the text.");
  flags.add("encoding", cli::text(format.encoding, "NAME"), "",
            "The encoding of files with no byte-order mark, such as windows-1252. Default: UTF-8.");
  flags.add("threads", cli::whole(threads, 1, 1 << 10), "", "Default: all cores.");
  flags.parse(
      "lockstep tokenize TEXT... --tokenizer FILE_OR_FOLDER --out IDS.npy [FLAGS]\n\nTurns text "
      "into token ids. Each file of plain text is a document, and so is each line of\nJSON Lines. "
      "The end-of-text token follows each.",
      "  lockstep tokenize books/ notes.jsonl.gz --tokenizer gpt2/ --out ids.npy\n");

  run_on_leader(job, [&] {
    if (tokenizer_path.empty()) refuse("--tokenizer is needed.");
    io::check_output("--out", out, io::TokenWriter::kind(), files);
    if (out.extension() != ".npy") refuse("--out: {} must end in .npy.", out.string());
    const auto tokenizer = Tokenizer::read(tokenizer_path);
    io::TokenWriter writer(out, tokenizer->size(), tokenizer->mark());
    const Tokenized found = tokenize(*tokenizer, files, format, static_cast<int>(threads),
                                     [&](const Encoded& some) { writer.add(some.ids); });
    if (writer.size() == 0) refuse("{} holds no text.", files.front().string());
    if (!found.had_json_lines && format.field != kWholeLines)
      check_flags_suit(flags.stated(), kTokenizedData, files.front());
    writer.finish();
    print_out("wrote {} to {}: {}; a vocabulary of {}\n", count_of(writer.size(), "token"),
              out.string(), found.describe(*tokenizer), with_commas(tokenizer->size()));
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
