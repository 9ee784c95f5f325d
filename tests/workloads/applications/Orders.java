// Orders PORT DATABASE_PORT CONNECTIONS: one servlet in Tomcat, with HikariCP. `GET /MS` runs a query of that length.
import com.zaxxer.hikari.HikariDataSource;
import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.sql.Connection;
import java.sql.SQLException;
import org.apache.catalina.Context;
import org.apache.catalina.startup.Tomcat;

public class Orders extends HttpServlet {
  private static final long serialVersionUID = 1;
  static final HikariDataSource database = new HikariDataSource();

  static void findOrder(int ms) throws SQLException {
    try (Connection connection = database.getConnection()) {
      runQuery(connection, ms);
    }
  }

  static void runQuery(Connection connection, int ms) throws SQLException {
    connection.createStatement().execute("select pg_sleep(" + ms / 1000.0 + ")");
  }

  @Override
  protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
    try {
      findOrder(Integer.parseInt(request.getRequestURI().substring(1)));
    } catch (SQLException failure) {
      throw new IOException(failure);
    }
  }

  public static void main(String[] arguments) throws Exception {
    database.setJdbcUrl("jdbc:postgresql://127.0.0.1:" + arguments[1] + "/postgres?user=shop");
    database.setMaximumPoolSize(Integer.parseInt(arguments[2]));
    Tomcat tomcat = new Tomcat();
    tomcat.setPort(Integer.parseInt(arguments[0]));
    tomcat.getConnector();
    Context context = tomcat.addContext("", null);
    Tomcat.addServlet(context, "orders", new Orders()).addMapping("/");
    tomcat.start();
    tomcat.getServer().await();
  }
}
