//! Tomcat with HikariCP, Django under gunicorn, and Express, each with a fault and beside a twin without it.

use super::site::*;
use crate::support::*;

const JARS: [&str; 5] = ["tomcat10-embed-core", "tomcat10-annotations-api", "HikariCP", "slf4j-api", "postgresql"];

#[test]
fn an_undersized_pool_a_slow_query_and_a_blocking_call_are_found_in_the_applications_own_code() {
    let jars = JARS.map(|name| format!("/usr/share/java/{name}.jar"));
    let modules = prepared("express/node_modules");
    needs!("root", "/usr/bin/gunicorn", "/usr/lib/postgresql", &jars[0], &jars[2], &modules, &node());
    let (scene, tools) = (Scene::new(), prepared("runtimes/openjdk-debian/bin").display().to_string());
    let [sources, servers] = ["applications", "shop/servers"].map(|name| workload(name).display().to_string());
    let path = format!("-cp .:{}", jars.join(":"));
    scene.run(&format!("cp '{sources}'/* '{servers}' . && {tools}/javac {path} Orders.java")).ok();
    scene.run(&format!("ln -s '{}' .", modules.display())).ok();
    let mut site = Site::new(scene);
    site.serve("database", "./servers postgres 8000");
    site.await_port(8000);
    for (prefix, port, connections) in [("", 8001, 2), ("healthy-", 8011, 10)] {
        site.serve(&format!("{prefix}orders"), &format!("{tools}/java {path} Orders {port} 8000 {connections}"));
        let gunicorn = format!("gunicorn --workers 4 --bind 127.0.0.1:{} reports:application", port + 1);
        site.serve(&format!("{prefix}reports"), &format!("env DATABASE_PORT=8000 {gunicorn}"));
        site.serve(&format!("{prefix}accounts"), &format!("{} accounts.js {}", node(), port + 2));
        (port..port + 3).for_each(|port| site.await_port(port));
    }
    let loads = ["8001/200,8,0", "8002/300,3,0", "8003/300,1,300", "8011/2,4,200", "8012/2,4,200", "8013/2,1,500"];
    let (_load, agent) = (site.http_load(&loads.map(String::from)), site.start_agent());
    let found = findings(&agent, [after_windows(&site, 1), after_windows(&site, 2)]);
    let expected = [
        (
            "orders",
            "lock",
            "Orders.findOrder",
            "The lock's holder waits for a network peer in `Orders.runQuery` (Orders.java:",
            6.0,
        ),
        ("reports", "network", "sales_report", "The service `database` ends the wait", 3.0),
        ("accounts", "child", "checkPassword", "block an event loop", 0.5),
    ];
    let mismatch = |(service, reason, function, words, average)| {
        Expected { service, reason, function, words, average: Some(average) }.mismatch(&found, 0.2)
    };
    let mut wrong = false_alarms(&found, |service| service.starts_with("healthy-"));
    wrong.extend(expected.into_iter().filter_map(mismatch));
    assert!(wrong.is_empty(), "{}\n{}", wrong.join("\n"), site.scene.table(&agent.url));
}
