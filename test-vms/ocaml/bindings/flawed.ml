(* Uses the sqlite3 and ssl bindings rightly, with young values. Some of their stubs break the collector's rules. *)

let fresh text = Bytes.to_string (Bytes.of_string text)

let database round =
  let db = Sqlite3.db_open (fresh ":memory:") in
  Sqlite3.create_fun1 db (fresh "plus") (function
    | INT n -> INT (Int64.add n (Int64.of_int round))
    | other -> other);
  let rows = ref [] in
  Sqlite3.Rc.check (Sqlite3.exec_not_null_no_headers db ~cb:(fun row -> rows := row.(0) :: !rows) "select plus(40)");
  ignore (Sqlite3.db_close db);
  String.concat " " !rows

let context () =
  let context = Ssl.create_context SSLv23 Client_context in
  Ssl.set_cipher_list context (fresh "HIGH:!aNULL");
  Ssl.load_verify_locations context (fresh "") (fresh ".");
  Ssl.disable_protocols context [ SSLv3 ]

let () =
  Ssl.init ();
  for round = 1 to 3 do
    print_endline (database round);
    context ()
  done
