#define CURL_DISABLE_TYPECHECK  // Its macros would hide the functions that are imported below.
#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "collectives/outer/store.h"
#include "ops/base/shared_library.h"
#include "ops/base/text.h"

namespace lockstep::outer {
namespace {

// It is loaded only for a store in S3, so that nothing else needs it.
struct Curl {
  Curl() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  SharedLibrary library{"libcurl.so.4"};
  LOCKSTEP_IMPORT(library, curl_global_init);
  LOCKSTEP_IMPORT(library, curl_easy_init);
  LOCKSTEP_IMPORT(library, curl_easy_reset);
  LOCKSTEP_IMPORT(library, curl_easy_cleanup);
  LOCKSTEP_IMPORT(library, curl_easy_setopt);
  LOCKSTEP_IMPORT(library, curl_easy_getinfo);
  LOCKSTEP_IMPORT(library, curl_easy_perform);
  LOCKSTEP_IMPORT(library, curl_easy_strerror);
  LOCKSTEP_IMPORT(library, curl_easy_escape);
  LOCKSTEP_IMPORT(library, curl_free);
  LOCKSTEP_IMPORT(library, curl_slist_append);
  LOCKSTEP_IMPORT(library, curl_slist_free_all);
};

const Curl& curl() {
  static const Curl loaded;
  return loaded;
}

// The value of the first of these variables that has one.
std::string first_set(std::initializer_list<const char*> names, const char* otherwise = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && !trim(value).empty()) return std::string(trim(value));
  }
  return otherwise;
}

struct Reply {
  long status = 0;
  std::string body;
  size_t most = 0;

  // Only this of an error's text is shown, since the rest may repeat the key.
  std::string code() const {
    const size_t start = body.find("<Code>");
    if (start == std::string::npos) return "";
    return printable(body.substr(start + 6, body.find('<', start + 6) - start - 6));
  }
};

size_t append_to_reply(const char* bytes, size_t /*one*/, size_t count, void* context) {
  Reply& reply = *static_cast<Reply*>(context);
  const size_t taken = std::min(count, reply.most - reply.body.size());
  reply.body.append(bytes, taken);
  return taken;  // Fewer than `count` end the transfer.
}

int is_transfer_cancelled(void* signals, curl_off_t /*to_get*/, curl_off_t /*got*/,
                          curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  return static_cast<const Signals*>(signals)->is_cancelled() ? 1 : 0;
}

class S3Store : public Store {
 public:
  S3Store(const std::string& url, double patience, Signals& signals)
      : place_(url),
        silence_(static_cast<long>(std::clamp(patience, 2.0, 30.0))),
        signals_(signals) {
    if (key_.empty() != secret_.empty())
      refuse("{} needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.", place_);
    std::vector<std::string> parts = split(url.substr(5), '/');
    std::erase(parts, "");
    std::string endpoint = first_set({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
    endpoint.erase(endpoint.find_last_not_of('/') + 1);
    const std::string amazon = fmt::format("s3.{}.amazonaws.com", region_);
    if (!endpoint.empty()) {
      base_ = endpoint.find("://") == std::string::npos ? "https://" + endpoint : endpoint;
    } else if (parts.front().find('.') != std::string::npos) {  // No certificate has such a name.
      base_ = "https://" + amazon;
    } else {
      base_ = fmt::format("https://{}.{}", parts.front(), amazon);
      parts.erase(parts.begin());
    }
    const Handle handle = take_handle();
    for (const std::string& part : parts) {
      const std::unique_ptr<char, void (*)(void*)> escaped(
          curl().curl_easy_escape(handle.get(), part.c_str(), 0), curl().curl_free);
      base_.append("/").append(escaped.get());
    }
  }

  std::optional<std::string> get(const std::string& name, Index most) override {
    Reply reply = request(name, nullptr, most + 1);
    if (reply.status == 200) {
      reply.body.resize(std::min<size_t>(reply.body.size(), most + 1));
      return std::move(reply.body);
    }
    // To a key that may not list the bucket, Amazon says of a missing object that access is denied.
    if ((reply.status == 404 && reply.code() != "NoSuchBucket") ||
        (reply.status == 403 && reply.code() == "AccessDenied" && !key_.empty()))
      return {};
    throw_for(reply, "read", name);
  }

  bool put(const std::string& name, std::string_view bytes) override {
    const Reply reply = request(name, &bytes, 0);
    if (reply.status != 412 && reply.status / 100 != 2) throw_for(reply, "write", name);
    return reply.status != 412;
  }

 private:
  using Handle = std::unique_ptr<CURL, void (*)(CURL*)>;

  // A handle keeps its connection, which saves three round trips.
  Handle take_handle() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) idle_.emplace_back(curl().curl_easy_init(), curl().curl_easy_cleanup);
    Handle handle = std::move(idle_.back());
    idle_.pop_back();
    if (!handle) fail("libcurl could not start.");
    return handle;
  }

  std::vector<std::string> headers_for(bool puts) const {
    std::vector<std::string> lines;
    if (puts) lines = {"If-None-Match: *", "Content-Type: application/octet-stream"};
    if (key_.empty()) return lines;
    lines.emplace_back("x-amz-content-sha256: UNSIGNED-PAYLOAD");  // Objects have digests inside.
    if (!token_.empty()) lines.push_back("x-amz-security-token: " + token_);
    return lines;
  }

  Reply request(const std::string& name, const std::string_view* upload, Index most) {
    constexpr Index kLongestError = 4096;
    Handle handle = take_handle();
    const auto set = [&](CURLoption option, auto value) {
      if (curl().curl_easy_setopt(handle.get(), option, value) != CURLE_OK)
        refuse("{} needs libcurl 7.75 or later, with TLS.", place_);
    };
    Reply reply{.most = static_cast<size_t>(std::max(most, kLongestError))};
    std::array<char, CURL_ERROR_SIZE> error{};
    std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl().curl_slist_free_all);
    for (const std::string& line : headers_for(upload != nullptr))
      headers.reset(curl().curl_slist_append(headers.release(), line.c_str()));
    set(CURLOPT_URL, (base_ + "/" + name).c_str());
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    set(CURLOPT_ERRORBUFFER, error.data());
    set(CURLOPT_WRITEFUNCTION, append_to_reply);
    set(CURLOPT_WRITEDATA, &reply);
    set(CURLOPT_XFERINFOFUNCTION, is_transfer_cancelled);
    set(CURLOPT_XFERINFODATA, &signals_);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, silence_);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, silence_);
    if (!certificates_.empty()) set(CURLOPT_CAINFO, certificates_.c_str());
    if (!key_.empty()) {
      set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", region_).c_str());
      set(CURLOPT_USERNAME, key_.c_str());
      set(CURLOPT_PASSWORD, secret_.c_str());
    }
    if (upload != nullptr) {
      set(CURLOPT_CUSTOMREQUEST, "PUT");
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(upload->size()));
      set(CURLOPT_POSTFIELDS, upload->data());
    }
    const CURLcode result = curl().curl_easy_perform(handle.get());
    curl().curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &reply.status);
    curl().curl_easy_reset(handle.get());
    if (result != CURLE_OK && result != CURLE_WRITE_ERROR)
      throw_for(result, error[0] != 0 ? error.data() : curl().curl_easy_strerror(result));
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(handle));
    return reply;
  }

  [[noreturn]] void throw_for(CURLcode result, const char* reason) const {
    if (result == CURLE_ABORTED_BY_CALLBACK) throw Cancelled();
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
      refuse(
          "the server of {} cannot be verified: {}. If it has an authority of its own, name that "
          "one's certificate in AWS_CA_BUNDLE.",
          place_, reason);
    if (result == CURLE_URL_MALFORMAT || result == CURLE_UNSUPPORTED_PROTOCOL)
      refuse("{} has no valid address. Check AWS_ENDPOINT_URL and AWS_REGION.", place_);
    throw Unreachable(reason);
  }

  [[noreturn]] void throw_for(const Reply& reply, const char* verb, const std::string& name) const {
    const std::string code = reply.code();
    const std::string answer(trim(fmt::format("the server answers {} {}", reply.status, code)));
    const long status = reply.status;
    if ((status >= 500 && status != 501) || status == 408 || status == 409 || status == 429 ||
        code == "RequestTimeout")
      throw Unreachable(answer);
    refuse("cannot {} {}/{}: {}. {}", verb, place_, name, answer,
           code == "NoSuchBucket"           ? "Make the bucket first."
           : code == "RequestTimeTooSkewed" ? "This machine's clock is wrong."
           : code == "ExpiredToken"         ? "Renew AWS_SESSION_TOKEN."
           : status / 100 == 3 || code == "AuthorizationHeaderMalformed"
               ? "Set AWS_REGION to that of the bucket."
           : key_.empty()  ? "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
           : status == 403 ? "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and that key's rights."
                           : "Check AWS_ENDPOINT_URL.");
  }

  std::string place_;
  long silence_;
  Signals& signals_;
  std::string key_ = first_set({"AWS_ACCESS_KEY_ID"});
  std::string secret_ = first_set({"AWS_SECRET_ACCESS_KEY"});
  std::string token_ = first_set({"AWS_SESSION_TOKEN"});
  std::string region_ = first_set({"AWS_REGION", "AWS_DEFAULT_REGION"}, "us-east-1");
  std::string certificates_ = first_set({"AWS_CA_BUNDLE"});
  std::string base_;
  std::mutex mutex_;
  std::vector<Handle> idle_;
};

}  // namespace

std::unique_ptr<Store> open_s3_store(const std::string& url, double patience, Signals& signals) {
  return std::make_unique<S3Store>(url, patience, signals);
}

}  // namespace lockstep::outer
